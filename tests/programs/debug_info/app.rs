//! The same as app.c.

#![no_main]
#![no_std]

unsafe extern "C" {
    fn repeat(work: extern "C" fn(i32), len: i32) -> i32;
}

#[inline(always)]
fn stir(turns: u64) {
    // SAFETY: it only counts a register down.
    unsafe { core::arch::asm!("2: dec {0}", "jnz 2b", inout(reg) turns => _) };
}

#[inline(never)]
fn leaf(turns: u64) {
    stir(turns);
}

extern "C" fn middle(len: i32) {
    leaf(300_000 + len as u64);
    stir(1);
}

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    // SAFETY: repeat.c defines it with these types.
    unsafe { repeat(middle, 99) + 1 - core::hint::black_box(1) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
