//! Code in an enclave that has no file, no image, or is replaced.

use crate::call_graphs::leads_to;
use crate::replay::Replay;
use crate::stacks::{HOST, whole};

#[test]
fn an_image_with_no_file_is_unwound_from_memory() {
    let stacks = Replay::of("no-file").expect("no-file");
    // There are the entry, the main function, `shares`, nine levels and the leaf.
    stacks.expect_share(99, |stack| stack == HOST.to_owned() + &";[unknown]_[e]".repeat(13));
    let [enclave] = &stacks.facts.enclaves[..] else { panic!("{:?}", stacks.facts.enclaves) };
    assert!(matches!(&enclave.images[..], [image] if image.path.is_none()), "{enclave:?}");
}

#[test]
fn code_of_no_image_is_jit() {
    Replay::of("jit").expect("jit").expect_share(99, |stack| stack == whole("jit [jit]"));
}

#[test]
fn an_image_that_is_loaded_over_another_never_gets_its_names() {
    let stacks = Replay::of("plugins").expect("plugins");
    for (own, other) in [("first", "second"), ("second", "first")] {
        let expected = whole(&format!("plugins call_{own} plugin_entry in_{own}"));
        stacks.expect_share(35, |stack| stack == expected);
        let (caller, other_leaf) = (format!("call_{own}"), format!("in_{other}"));
        stacks.expect_all(|stack| !(stack.contains(&caller) && stack.contains(&other_leaf)));
    }
    assert_eq!(stacks.count(|stack| stack.contains("[cut]")), stacks.facts.flaws["code_replaced"]);
}

#[test]
fn ticks_that_wait_while_an_image_is_replaced_get_no_name() {
    let stacks = Replay::of("plugins").steps_per_round(3).expect("plugins.lagging");
    let true_stacks =
        ["first", "second"].map(|own| whole(&format!("plugins call_{own} plugin_entry in_{own}")));
    let is_true = |stack: &str| true_stacks.iter().any(|deepest| leads_to(deepest, stack));
    stacks.expect_share(50, is_true);
    let is_loading = |stack: &str| stack.starts_with(&whole("plugins load_next"));
    stacks.expect_all(|stack| {
        is_true(stack) || is_loading(stack) || stack == format!("{HOST};[cut];[enclave]")
    });
}
