//! Half an hour of `record -a -e all`, while enclaves start and end in every way.

mod long {
    use std::env;
    use std::time::Duration;

    use e2e::{Lab, Summary, printed};
    use machine::Vm;

    /// Each round has known numbers of events. An enclave enters a second after it was built, so that
    /// it has its probes by then. After a round, the recorder has time to forget the processes.
    const SCRIPT: &str = r#"
        end() { local from=${output[app]}; finish app ${1-0}; exec {from}<&-; rm $PIPES/app.*; }
        enclave() { start app enclave-host "$ENCLAVE" "$@" --on-input; await app ^size; sleep 1; tell app '\n'; }
        start profiler sgxprof record -a -e all -F 99 --switch-output 2m --summary summary.json
        await profiler ^Recording
        rounds=0
        while ((SECONDS < MINUTES * 60)); do
            enclave illegal_instructions --rounds 20; end
            enclave regions --parameter 30 --image-gap-pages 30 --map-gap --rounds 1; end
            enclave shares --threads 2 --seconds 0.3 --production; end
            enclave page_faults --seconds 0.1; end
            enclave trees; await app ^ready; sleep 0.3; kill -KILL ${pid[app]}; end 137
            # From here on ksgxd has run, and each enclave gets a mirror.
            if ((rounds == 1)); then enclave heap_walk --heap-pages 16500 --rounds 1; end; fi
            start app "$RUNNER" --signature dummy "$SGXS"
            await app ^ready; sleep 1; tell app 'count 1000\n'; await app ^done; end
            sleep 7
            ((++rounds))
            here=/proc/${pid[profiler]}
            # A library is opened at its first sample, which may come late. It must not be open twice.
            descriptors=$(readlink $here/fd/* | awk '!/\.so(\.[0-9]+)*$/ || seen[$0]++' | wc -l)
            echo $(awk '/^VmRSS/ { print $2 }' $here/status) $descriptors \
                $(ls $here/task | wc -l) $(wc -l <$here/maps) $(pgrep -c sgxprof-mirror) >>usage
        done
        kill -INT ${pid[profiler]}
        finish profiler
        echo rounds $rounds >rounds
    "#;

    /// Compares the largest value in the last third of the rounds with that in the middle third.
    fn expect_flat(usage: &str) {
        let rows: Vec<Vec<u64>> =
            usage.lines().map(|it| it.split(' ').map(|it| it.parse().unwrap()).collect()).collect();
        let third = rows.len() / 3;
        assert!(third >= 2, "too few rounds:\n{usage}");
        let columns = [
            ("KiB resident", 3),
            ("descriptors", 0),
            ("threads", 0),
            ("mappings", 3),
            ("mirrors", 0),
        ];
        for (index, (what, percent)) in columns.into_iter().enumerate() {
            let most = |rows: &[Vec<u64>]| rows.iter().map(|row| row[index]).max().unwrap();
            let [middle, last] = [&rows[third..2 * third], &rows[2 * third..]].map(most);
            println!("{what}: {} at first, then {middle}, then {last}", rows[0][index]);
            assert!(last * 100 <= middle * (100 + percent), "{what} grew:\n{usage}");
        }
    }

    /// Each sample that the summary counts is in exactly one file.
    fn expect_all_samples_stored(lab: &Lab, summary: &Summary) {
        let profiles: Vec<_> = summary.files.iter().map(|file| lab.profile(&file.path)).collect();
        let others = summary.events.iter().map(|(name, event)| (name.as_str(), event.samples));
        for (event, counted) in others.chain([("cpu-clock", summary.samples.total)]) {
            let stored: usize = profiles.iter().map(|it| it.count(|it| it.event == event)).sum();
            println!("{event}: {stored} samples in {} files", profiles.len());
            assert_eq!(stored, counted, "{event}");
        }
        let degraded: usize = summary.degraded.values().sum();
        assert_eq!(summary.samples.whole.unwrap() + degraded, summary.samples.total);
        println!("degraded: {:?}, lost: {:?}", summary.degraded, summary.lost);
    }

    #[test]
    #[ignore = "takes 30 minutes: run with cargo xtask test --long soak"]
    fn memory_and_descriptors_stay_flat_and_every_event_is_accounted_for() {
        let minutes: u64 = env::var("SGXPROF_SOAK_MINUTES").map_or(30, |it| it.parse().unwrap());
        let app = e2e::fortanix_app();
        let lab = Lab::new().with("RUNNER", app.runner).with("SGXS", app.sgxs);
        let lab = lab.with("MINUTES", minutes.to_string()).lasting(Duration::from_mins(minutes));
        let model = lab.in_guest(Vm::new().cpus(2).epc_mib(64), SCRIPT);
        let (summary, rounds) =
            (lab.summary("summary.json"), printed::<u64>(&lab.read("rounds"), "rounds"));
        println!("{rounds} rounds\n{}", lab.read("profiler.log"));

        expect_flat(&lab.read("usage"));
        expect_all_samples_stored(&lab, &summary);
        let events = &summary.events;
        assert_eq!(events["aex"].row("exit", "exception").count, 60 * rounds);
        assert_eq!(events["epc"].row("fault", "dynamic add").count, 30 * rounds);
        assert_eq!(events["ocall"].row("call", "insecure_time").count, 1000 * rounds);
        let exits = events["aex"].count_of_all_rows();
        println!("{exits} exits, and the model has {}", model.aex);
        assert!(exits.abs_diff(model.aex) * 100 <= model.aex);
    }
}
