//! `stat` on `tests/gramine-app/boundary.c`, whose calls are known.

mod installed {
    use e2e::{Lab, counted};
    use machine::workspace_root;
    use xtask::gramine::sign;

    use crate::stat::Counts;

    #[test]
    #[ignore = "needs Gramine and the emulated machine: run with cargo xtask test"]
    fn the_calls_of_a_production_enclave_and_its_child_are_counted_by_name() {
        let lab = Lab::new().with_gramine().without_kernel_names();
        lab.compile("../gramine-app/boundary.c", "app", &["-O2", "-pthread"]);
        let template = workspace_root().join("tests/gramine-app/app.manifest.template");
        lab.here("touch scratch");
        // The child builds an enclave of this size in less time than a uprobe's removal takes.
        sign(&lab.path(""), "app", &template, &["-Ddebug=false", "-Dsize=32M"]).unwrap();
        let script = r#"
            touch /run/scratch; mount --bind /run/scratch scratch
            sgxprof stat --json -- "$SGX" app count branch >stat.json
        "#;
        let model = lab.in_guest(counted().epc_mib(256), script);
        let counts = Counts::read(&lab, "stat.json");
        // Four threads and a child make a thousand each.
        assert_eq!(counts.events["ocall"].row("call", "pwrite").count, 5000);
        let exits = counts.events["aex"].count_of_all_rows();
        println!("{exits} exits; {model:?}; {:#?}", counts.memory);
        assert!(exits.abs_diff(model.aex) * 100 <= model.aex);

        let paged = &counts.events["epc"].paging.as_ref().unwrap().enclaves;
        let touched = Vec::from_iter(counts.memory.iter().map(|enclave| enclave.touched.pages()));
        assert_eq!(touched, Vec::from_iter(paged.iter().map(|enclave| enclave.distinct_pages)));
        assert!(
            touched.len() == 2 && counts.memory.iter().all(|it| it.size.value == Some(32 << 20))
        );
    }
}
