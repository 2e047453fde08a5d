//! A program of the Intel SGX SDK, with no flags, on the emulated machine and in simulation mode.

use std::env;

use e2e::{Lab, Profile, Recording, Sample, counted};
use machine::workspace_root;

/// The simulator's `do_ocall` ends in a call, and its frame had the name of the next function.
#[test]
#[ignore = "needs root or the emulated machine: run with cargo xtask test"]
fn a_function_that_ends_in_a_call_keeps_its_name() {
    let source = r#"
        #include <stdlib.h>
        #include <time.h>
        void ends_in_a_call(void);
        __asm__(".text; .type ends_in_a_call, @function; .type next_function, @function;"
                "ends_in_a_call: .cfi_startproc; push %rax; .cfi_def_cfa_offset 16;"
                "call work; .cfi_endproc; .size ends_in_a_call, . - ends_in_a_call;"
                "next_function: ret; .size next_function, 1");
        void work(void) {
            while (clock() < CLOCKS_PER_SEC / 5)
                for (volatile int turn = 0; turn < 1000000; turn++) {}
            exit(0);
        }
        int main(void) { ends_in_a_call(); }
    "#;
    let lab = Lab::new().with("SOURCE", source);
    lab.here(r#"cc -x c -o last-call - <<<"$SOURCE""#);
    let [run] = lab.record_by(["-F 1999 -- ./last-call"], |script| lab.as_root(script));
    let working = run.profile.only(|sample| sample.user_leaf() == "work").at_least(50);
    working.expect(95.0, "below its caller", |sample| {
        sample.chain_from("main") == ["main", "ends_in_a_call", "work"]
    });
}

const ENCLAVE: &str = "/enclave.signed.so";

/// A lab that holds `tests/intel-sdk-app`, built for `mode` with the SDK that `variable` names.
fn lab_with_app(variable: &str, mode: &str) -> Lab {
    lab_with(variable, &format!("{mode} ."))
}

/// `arguments` are those of its `build.sh`.
fn lab_with(variable: &str, arguments: &str) -> Lab {
    let lab = Lab::new()
        .with("SGX_SDK", env::var_os(variable).expect(variable))
        .with("APP", workspace_root().join("tests/intel-sdk-app"));
    lab.here(&format!(r#""$APP/build.sh" {arguments}"#));
    lab
}

fn inside(profile: &Profile) -> Profile {
    let is_inside = |sample: &Sample| {
        sample.has("[enclave]") || sample.frames.iter().any(|it| it.file.ends_with(ENCLAVE))
    };
    profile.only(is_inside).at_least(200)
}

/// Whether the chain leads from the host's loop, through the uRTS, to the end of `path`.
/// The stripped uRTS has no names, and the way from the entry to the ECALL is the SDK's affair.
fn runs_through(sample: &Sample, path: &str) -> bool {
    let path: Vec<_> = path.split(' ').collect();
    is_whole(sample) && sample.chain_from("enclave_entry").windows(path.len()).any(|it| it == path)
}

fn is_whole(sample: &Sample) -> bool {
    let unnamed =
        sample.frames.iter().any(|it| it.file.ends_with(ENCLAVE) && it.name == "[unknown]");
    sample.chain_from("main").starts_with(&["main", "repeat"])
        && !unnamed
        && ["[cut]", "[enclave]"].iter().all(|marker| !sample.has(marker))
}

mod installed {
    use super::*;
    use crate::edl_calls::App;

    // At these rates, some 80 samples go unread while the host's libraries are loaded.
    const COMPUTE: &str = "-F 4999 -- ./host compute 0.5";
    const OCALLS: &str = "-F 9999 -- ./host ocalls 0.5";
    const EXCEPTIONS: &str = "-F 4999 -- ./host exceptions 0.5";

    fn check([compute, ocalls, exceptions]: &[Recording; 3], simulated: bool) {
        let [enclave] = &compute.summary.enclaves[..] else { panic!("{:?}", compute.summary) };
        assert!(enclave.images[0].path.as_ref().unwrap().ends_with(&ENCLAVE[1..]));
        assert_eq!(enclave.base.as_ref(), Some(&enclave.images[0].address));
        assert_eq!(enclave.ssa_frame_size.is_none(), simulated);

        let computing = inside(&compute.profile);
        computing.expect(90.0, "whole, to the work", |it| {
            runs_through(it, "compute outer inner shuffle")
        });
        let in_enclave = computing.count(|it| it.mode == e2e::CpuMode::User);
        assert!(compute.summary.samples.enclave.abs_diff(in_enclave) * 50 < in_enclave);

        let calling = inside(&ocalls.profile);
        calling.expect(93.0, "whole", is_whole);
        // The simulator's EEXIT, in `_SE3`, runs on the host's stack.
        let in_ocall = |it: &Sample| (it.has("do_ocall") || it.has("asm_oret")) && !it.has("_SE3");
        let in_ocall = calling.only(in_ocall).at_least(50);
        in_ocall.expect(85.0, "below their caller", |it| {
            runs_through(it, "inner call_out work_outside")
        });
        let outside = ocalls.profile.only(|it| it.has("app_work_outside")).at_least(5);
        outside.expect(80.0, "an OCALL's work below the ECALL", is_whole);

        let excepting = inside(&exceptions.profile);
        excepting.expect(95.0, "whole", is_whole);
        excepting.only(|it| it.has("on_exception")).at_least(30).expect(
            95.0,
            "from the interrupted code into the handler",
            |it| runs_through(it, "outer inner divide internal_handle_exception on_exception"),
        );
    }

    #[test]
    #[ignore = "needs the Intel SGX SDK: run with cargo xtask test"]
    fn an_enclave_that_is_entered_through_the_vdso_is_whole() {
        let runs =
            lab_with_app("SGX_SDK", "hardware").record(counted(), [COMPUTE, OCALLS, EXCEPTIONS]);
        check(&runs, false);
        inside(&runs[0].profile)
            .expect(99.0, "in the vDSO", |it| it.has("__vdso_sgx_enter_enclave"));
    }

    #[test]
    #[ignore = "needs the Intel SGX SDK: run with cargo xtask test"]
    fn an_enclave_that_is_entered_directly_is_whole() {
        let without_vdso = counted().kernel_arg("vdso=0");
        let runs =
            lab_with_app("SGX_SDK", "hardware").record(without_vdso, [COMPUTE, OCALLS, EXCEPTIONS]);
        check(&runs, false);
        assert_eq!(runs[0].profile.count(|it| it.has("__vdso_sgx_enter_enclave")), 0);
    }

    #[test]
    #[ignore = "needs the Intel SGX SDK: run with cargo xtask test"]
    fn a_simulated_enclave_is_whole() {
        let lab = lab_with_app("SGX_SDK", "simulation");
        let runs = [COMPUTE, OCALLS, EXCEPTIONS].map(|run| run.replace("0.5", "2"));
        check(
            &lab.record_by(runs.each_ref().map(String::as_str), |script| lab.as_root(script)),
            true,
        );
    }

    fn calls_app(mode: &str) -> App {
        let lab = lab_with("SGX_SDK", &format!("{mode} . calls"));
        App { lab, wait: "sgx_thread_wait_untrusted_event_ocall", allows_nesting: true }
    }

    #[test]
    #[ignore = "needs the Intel SGX SDK: run with cargo xtask test"]
    fn calls_through_the_vdso_are_counted_with_their_callers() {
        calls_app("hardware").check_hardware(counted());
    }

    #[test]
    #[ignore = "needs the Intel SGX SDK: run with cargo xtask test"]
    fn direct_calls_are_counted_with_their_callers() {
        calls_app("hardware").check_hardware(counted().kernel_arg("vdso=0"));
    }

    #[test]
    #[ignore = "needs the Intel SGX SDK: run with cargo xtask test"]
    fn waits_switchless_calls_and_those_of_a_production_enclave_are_counted() {
        calls_app("hardware").check_waits_and_hidden_calls(counted());
    }

    #[test]
    #[ignore = "needs the Intel SGX SDK: run with cargo xtask test"]
    fn a_million_simulated_calls_are_counted_with_their_callers() {
        calls_app("simulation").check_simulation();
    }

    #[test]
    #[ignore = "needs the Intel SGX SDK: run with cargo xtask test"]
    fn all_enclaves_of_a_machine_are_found_whether_simulated_or_not() {
        let lab = lab_with_app("SGX_SDK", "hardware");
        lab.here(r#""$APP/build.sh" simulation simulation"#);
        let script = r#"
            start real ./host compute 0.1
            start simulated env -C simulation ./host compute 0.1
            await real ^ready
            await simulated ^ready
            sgxprof list --json >list.json
            start profiler sgxprof record -a -F 4999 --summary all.json
            await profiler ^Recording
            finish real
            finish simulated
            # A simulation that starts later is followed from the collector's next round.
            env -C simulation ./host compute 0.3
            kill -INT ${pid[profiler]}
            finish profiler
        "#;
        lab.in_guest(counted(), script);
        let listed = crate::list::listing(&lab, "list.json").enclaves;
        let facts =
            listed.iter().map(|it| (it.runtime.as_deref(), it.debug, it.threads, it.simulated));
        let expected =
            [false, true].map(|simulated| (Some("intel-sgx-sdk"), Some(true), Some(2), simulated));
        assert!(facts.eq(expected), "{listed:?}");
        // The kernel tells the one size, and the uRTS the other.
        assert!(listed[0].size.is_some() && listed[0].size == listed[1].size, "{listed:?}");

        let (enclaves, profile) = (lab.summary("all.json").enclaves, lab.profile("perf.data"));
        let simulated = enclaves.iter().filter(|it| it.ssa_frame_size.is_none()).count();
        assert_eq!((enclaves.len(), simulated), (3, 2), "{enclaves:?}");
        for enclave in enclaves {
            inside(&profile.only(|it| it.pid == enclave.pid)).expect(
                90.0,
                "whole, to the work",
                |it| runs_through(it, "compute outer inner"),
            );
        }
    }
}

/// The SDK grants AEX-Notify only with AVX, and its mitigation uses AVX2 and BMI2. The emulated CPU
/// has none of them, so this takes a copy of the SDK that does without.
mod without_avx {
    use super::*;

    #[test]
    #[ignore = "needs an Intel SGX SDK without AVX: run with cargo xtask test"]
    fn a_notification_lies_below_the_code_that_it_interrupted() {
        let lab = lab_with_app("SGX_SDK_WITHOUT_AVX", "aex-notify");
        let [run] = lab.record(counted(), ["-F 9999 -- ./host notified 0.3"]);
        let profile = inside(&run.profile);
        profile.expect(97.0, "whole", is_whole);
        let mitigation = "constant_time_apply_sgxstep_mitigation_and_continue_execution";
        for handler in ["on_notification", mitigation] {
            let handling = profile.only(|it| it.has(handler)).at_least(15);
            handling.expect(75.0, handler, |it| runs_through(it, "outer inner divide_and_spin"));
        }
        let twice = |it: &Sample| it.frames.iter().filter(|it| it.name == "outer").count() > 1;
        assert_eq!(profile.count(twice), 0);
    }
}
