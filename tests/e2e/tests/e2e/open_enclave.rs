//! A program of Open Enclave, with no flags, on the emulated machine and in simulation mode.

mod installed {
    use std::env;

    use e2e::{Lab, Profile, Recording, Sample, counted};
    use machine::workspace_root;

    use crate::edl_calls::App;

    const IMAGES: [&str; 2] = ["/enclave.signed", "/libmodule.so"];

    /// A lab that holds `tests/open-enclave-app`.
    fn lab_with_app() -> Lab {
        lab_with("")
    }

    /// `argument` is that of its `build.sh`.
    fn lab_with(argument: &str) -> Lab {
        let inherited = |name| env::var_os(name).unwrap_or_default();
        let lab = Lab::new()
            .with("TOOLS", inherited("PATH"))
            .with("PKG_CONFIG_PATH", inherited("PKG_CONFIG_PATH"))
            .with("LD_LIBRARY_PATH", inherited("LD_LIBRARY_PATH"))
            .with("APP", workspace_root().join("tests/open-enclave-app"));
        lab.here(&format!(r#"PATH=$TOOLS "$APP/build.sh" {argument}"#));
        lab
    }

    fn is_inside(file: &str) -> bool {
        IMAGES.iter().any(|image| file.ends_with(image))
    }

    fn inside(profile: &Profile) -> Profile {
        let inside = profile.only(|sample| {
            sample.has("[enclave]") || sample.frames.iter().any(|it| is_inside(&it.file))
        });
        inside.at_least(200)
    }

    fn is_whole(sample: &Sample) -> bool {
        let unnamed = sample.frames.iter().any(|it| is_inside(&it.file) && it.name == "[unknown]");
        sample.frames[0].name == "_start"
            && sample.has("main")
            && !unnamed
            && ["[cut]", "[enclave]", "[jit]"].iter().all(|marker| !sample.has(marker))
    }

    /// Whether the chain is whole, and holds `path`: names with spaces between them.
    fn runs_through(sample: &Sample, path: &str) -> bool {
        let path: Vec<_> = path.split(' ').collect();
        is_whole(sample) && sample.chain_from("oe_ecall").windows(path.len()).any(|it| it == path)
    }

    fn check_computing(run: &Recording) {
        let [enclave] = &run.summary.enclaves[..] else { panic!("{:?}", run.summary) };
        let paths = enclave.images.iter().map(|it| it.path.as_ref().unwrap().to_str().unwrap());
        assert_eq!(paths.filter(|it| is_inside(it)).count(), 2, "{enclave:?}");
        let inside = inside(&run.profile);
        inside.expect(95.0, "whole and named", is_whole);
        inside
            .expect(15.0, "in mbed TLS", |it| runs_through(it, "ecall_compute compute hash_page"));
        inside.expect(15.0, "in the module", |it| {
            runs_through(it, "ecall_compute compute module_work module_leaf")
        });
    }

    fn check_calling_out(run: &Recording) {
        inside(&run.profile).expect(95.0, "whole and named", is_whole);
        let outside = run.profile.only(|it| it.has("ocall_work_outside")).at_least(100);
        // With `cpu` alone, a simulation does not tell which thread of the enclave has called.
        let is_simulated = run.summary.enclaves[0].simulated;
        outside.expect(95.0, "an OCALL's work above its caller", |it| {
            runs_through(it, "__oe_host_stack_bridge __oe_dispatch_ocall")
                && if is_simulated {
                    !it.frames.iter().any(|frame| is_inside(&frame.file))
                } else {
                    runs_through(it, "ecall_call_out call_out work_outside oe_call_host_function")
                        && runs_through(it, "oe_ocall __oe_host_stack_bridge")
                }
        });
    }

    fn check_hardware(vm: machine::Vm) -> Profile {
        let runs = [
            "-F 4999 -- ./host enclave.signed debug 200 compute",
            "-F 4999 -- ./host enclave.signed debug 200 call_out",
            "-F 4999 -- ./host enclave.signed debug 200 raise_faults",
        ];
        let [computing, calling_out, faulting] = lab_with_app().record(vm, runs);
        check_computing(&computing);
        check_calling_out(&calling_out);
        let in_call = calling_out.profile.only(|it| it.has("ecall_call_out"));
        let in_vdso = in_call.percent(|it| it.passes("__vdso_sgx_enter_enclave ecall_call_out"));
        assert!(in_vdso == 0.0 || in_vdso > 97.0, "two towers: {in_vdso}% stand on the vDSO");
        let faulting = inside(&faulting.profile);
        faulting.expect(95.0, "whole and named", is_whole);
        faulting.only(|it| it.has("on_fault")).at_least(100).expect(
            95.0,
            "above the fault",
            |it| runs_through(it, "raise_faults fault oe_real_exception_dispatcher on_fault"),
        );
        inside(&computing.profile)
    }

    #[test]
    #[ignore = "needs Open Enclave: run with cargo xtask test"]
    fn an_enclave_that_is_entered_through_the_vdso_is_whole() {
        check_hardware(counted())
            .expect(99.0, "in the vDSO", |it| it.has("__vdso_sgx_enter_enclave"));
    }

    #[test]
    #[ignore = "needs Open Enclave: run with cargo xtask test"]
    fn an_enclave_that_is_entered_directly_is_whole() {
        let inside = check_hardware(counted().kernel_arg("vdso=0"));
        assert_eq!(inside.count(|it| it.has("__vdso_sgx_enter_enclave")), 0);
    }

    #[test]
    #[ignore = "needs Open Enclave: run with cargo xtask test"]
    fn a_simulated_enclave_is_whole() {
        let lab = lab_with_app();
        let runs = [
            "-F 1999 -- ./host enclave.signed simulation 5000 compute",
            "-F 1999 -- ./host enclave.signed simulation 5000 call_out",
        ];
        let [computing, calling_out] = lab.record_by(runs, |script| lab.as_root(script));
        check_computing(&computing);
        check_calling_out(&calling_out);
    }

    fn calls_app() -> App {
        App { lab: lab_with("calls"), wait: "OE_OCALL_THREAD_WAIT", allows_nesting: false }
    }

    #[test]
    #[ignore = "needs Open Enclave: run with cargo xtask test"]
    fn calls_through_the_vdso_are_counted_with_their_callers() {
        calls_app().check_hardware(counted());
    }

    #[test]
    #[ignore = "needs Open Enclave: run with cargo xtask test"]
    fn direct_calls_are_counted_with_their_callers() {
        calls_app().check_hardware(counted().kernel_arg("vdso=0"));
    }

    #[test]
    #[ignore = "needs Open Enclave: run with cargo xtask test"]
    fn waits_switchless_calls_and_those_of_a_production_enclave_are_counted() {
        calls_app().check_waits_and_hidden_calls(counted());
    }

    #[test]
    #[ignore = "needs Open Enclave: run with cargo xtask test"]
    fn a_million_simulated_calls_are_counted_with_their_callers() {
        calls_app().check_simulation();
    }

    /// This kernel's vDSO has an enclave entry, which changes a simulation's frames too.
    #[test]
    #[ignore = "needs Open Enclave: run with cargo xtask test"]
    fn all_enclaves_of_a_machine_are_found_in_stripped_hosts_too() {
        let lab = lab_with_app();
        let script = r#"
            strip -o stripped host
            start simulated ./host enclave.signed simulation 100 compute
            start stripped ./stripped enclave.signed debug 100 compute call_out
            await simulated ^ready
            await stripped ^ready
            start profiler sgxprof record -a -F 4999
            await profiler ^Recording
            finish simulated
            finish stripped
            kill -INT ${pid[profiler]}
            finish profiler
        "#;
        lab.in_guest(counted(), script);
        let profile = lab.profile("perf.data");
        let simulated = inside(&profile.only(|it| it.command == "host"));
        simulated.expect(95.0, "whole, through the host's entry", |it| {
            is_whole(it) && it.has("oe_ecall") && it.has("ecall_compute")
        });
        let stripped = inside(&profile.only(|it| it.command == "stripped"));
        let in_module = stripped.only(|it| it.has("module_leaf")).at_least(50);
        in_module
            .expect(95.0, "whole", |it| it.has("__vdso_sgx_enter_enclave") && !it.has("[cut]"));
        // Without symbols, an OCALL leads into the enclave, and from there no frame may repeat.
        let calling_out = stripped.only(|it| it.has("ecall_call_out")).at_least(200);
        calling_out.expect(100.0, "with one ECALL", |it| {
            it.frames.iter().filter(|frame| frame.name == "ecall_call_out").count() == 1
        });
    }
}
