//! AEX-Notify, under the kernel's own timer interrupts.

use std::sync::atomic::AtomicU64;

use enclave_host::Exit;
use machine::Counters;

use crate::guest::Machine;
use crate::probe::{PROTECTION, Probe, label, vector};

const DEBUG_OPT_IN: u64 = 1;
const AEX_NOTIFY: u64 = 2;
/// Two instructions each: a tenth of a second, or ten ticks at the least.
const TURNS: u64 = 50_000_000;

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn eresume_goes_to_the_entry_point_if_the_tcs_and_the_frame_both_ask() {
    Machine::Counted.run(|| {
        let probe = Probe::new(label!(probe_notify));
        let count_down = |flags| {
            probe.set_tcs_flags(flags);
            let (shared, before) = ([const { AtomicU64::new(0) }; 2], Counters::in_guest());
            assert_eq!(probe.enter(TURNS, &shared), Exit::Left);
            let exits = Counters::in_guest().unwrap().since(&before.unwrap()).aex;
            assert!(exits >= 10, "{exits} exits");
            assert_eq!(probe.cssa(), 0);
            (exits, shared.map(AtomicU64::into_inner))
        };
        assert_eq!(count_down(DEBUG_OPT_IN).1, [0, 0]);

        let (exits, [notified, interrupted_at]) = count_down(DEBUG_OPT_IN | AEX_NOTIFY);
        // An exit may hit the handler, or come before the frame asks.
        assert!((exits - 2..=exits).contains(&notified), "{notified} of {exits}");
        let routine = [label!(probe_notify), label!(probe_notified)].map(|it| probe.address(it));
        assert!((routine[0]..routine[1]).contains(&interrupted_at));

        // The enclave lacks the attribute, so only a debugger that opts in may set the flag.
        probe.set_tcs_flags(AEX_NOTIFY);
        assert_eq!(vector(probe.enter(1, &[0_u64; 2])), Some(PROTECTION));
    });
}
