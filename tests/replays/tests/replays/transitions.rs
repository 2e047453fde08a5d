//! Threads that leave their enclave: for an exception, for the kernel, and for an OCALL.

use crate::replay::Replay;
use crate::stacks::{in_enclave, user_part, whole};

#[test]
fn a_nested_exit_has_the_handler_and_the_code_that_it_interrupted() {
    let handler = in_enclave("enclave_entry enclave_exception handle_exception handler_leaf");
    let expected = format!("{};{handler}", whole("exceptions raise_exception"));
    Replay::of("exceptions").expect("exceptions").expect_share(95, |stack| stack == expected);
}

#[test]
fn a_tick_in_the_kernel_has_the_enclave_code_that_faulted() {
    let stacks = Replay::of("page-faults").expect("page-faults");
    let faulted = whole("page_faults touch_pages");
    let in_kernel = stacks.count(|stack| user_part(stack) == faulted && stack != faulted);
    assert!(2 * in_kernel > stacks.count(|_| true), "{in_kernel} ticks");
    stacks.expect_all(|stack| stack.starts_with("start_thread;host_thread;host_ecall;"));
}

#[test]
fn the_work_of_an_ocall_is_the_hosts() {
    let stacks = Replay::of("ocalls").expect("ocalls");
    let sides =
        [whole("ocalls work_inside"), "start_thread;host_thread;host_ecall;host_ocall_work".into()];
    for side in &sides {
        stacks.expect_share(25, |stack| stack == side);
    }
    stacks.expect_share(95, |stack| sides.iter().any(|side| side == stack));
}
