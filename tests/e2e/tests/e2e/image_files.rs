//! An enclave's file is used only if it is the one that was loaded, wherever it is.

use e2e::{Lab, Profile, Sample, counted};
use xtask::workloads::{Workloads, with_lld};

use crate::shares::{LEVELS, expect_shares, whole_in_enclave};

/// `attach NAME FILE` starts an enclave; `profile NAME OPTIONS...` records it and ends it.
const STEPS: &str = r#"
    attach() {
        start $1 enclave-host "$2" shares --until-eof
        await $1 ^ready
    }
    profile() {
        local name=$1
        shift
        sgxprof record -p ${pid[$name]} -F 1999 -d 0.25 -o $name.data --summary $name.json "$@"
        finish $name
    }
"#;

fn workers(lab: &Lab, name: &str) -> Profile {
    println!("{name}:");
    lab.profile(&format!("{name}.data")).workers().at_least(200)
}

/// Whether the chain has all its frames, of which the enclave's have their own name or none.
fn whole_with_no_wrong_name(sample: &Sample) -> bool {
    let names = ["enclave_entry", "enclave_main"].into_iter().chain(LEVELS.split(' '));
    sample.above_whole_host_chain().is_some_and(|chain| {
        let Some((leaf, callers)) = chain.split_last() else { return false };
        callers.len() == names.clone().count()
            && callers.iter().zip(names).all(|(found, name)| [name, "[unknown]"].contains(found))
            && (*leaf == "[unknown]" || leaf.starts_with("share_"))
    })
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn odd_paths_deleted_files_and_files_that_change_later_keep_their_names() {
    let lab = Lab::new().without_kernel_names();
    let without_id = ["-Wl,--build-id=none"];
    Workloads::Enclave.build_as(&lab.path("no-id.elf"), &without_id).unwrap();
    Workloads::EnclaveWithFramePointers.build_as(&lab.path("other.elf"), &without_id).unwrap();
    let script = r#"
        mkdir 'a folder'
        cp "$ENCLAVE" $'a folder/caf\xe9 1.elf'
        attach odd $'a folder/../a folder/caf\xe9 1.elf'
        profile odd

        cp "$ENCLAVE_NO_TABLES" /run/held.elf
        exec {held}</run/held.elf
        attach deleted /run/held.elf
        rm /run/held.elf
        profile deleted
        exec {held}<&-

        cp "$ENCLAVE_FP" with-id.elf
        attach rebuilt with-id.elf
        profile rebuilt
        cat "$ENCLAVE" >with-id.elf

        attach rebuilt_without_id no-id.elf
        profile rebuilt_without_id
        cat other.elf >no-id.elf
    "#;
    lab.in_guest(counted(), &[STEPS, script].concat());
    for name in ["odd", "deleted", "rebuilt", "rebuilt_without_id"] {
        workers(&lab, name).expect(98.0, "whole", whole_in_enclave);
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_file_that_no_longer_matches_gives_no_name_and_memory_gives_the_stacks() {
    let lab = Lab::new().without_kernel_names();
    let build = |file: &str, arguments: &[&str]| {
        Workloads::Enclave.build_as(&lab.path(file), arguments).unwrap();
    };
    build("exports.elf", &["-Wl,--export-dynamic"]);
    build("no-id.elf", &["-Wl,--build-id=none"]);
    let id = format!("-Wl,--build-id=0x{}", "55".repeat(20));
    build("same-id.elf", &[&id]);
    build("no-id-rebuilt.elf", &["-Wl,--build-id=none", "-falign-functions=32"]);
    // The same id and layout, with other names and other code.
    lab.here(
        r#"
        mkdir right wrong
        cp exports.elf no-id.elf same-id.elf "$ENCLAVE" right
        cp no-id-rebuilt.elf "$ENCLAVE_FP" wrong
        objcopy -O binary -j .text same-id.elf text
        tr '\303' '\313' <text >patched
        objcopy --update-section .text=patched --prefix-symbols wrong_ same-id.elf wrong/patched.elf
        "#,
    );
    let script = r#"
        attach patched same-id.elf
        cat wrong/patched.elf >same-id.elf
        profile patched

        attach gone exports.elf
        rm exports.elf
        profile gone

        cp "$ENCLAVE" replaced.elf
        attach replaced replaced.elf
        cat "$ENCLAVE_FP" >replaced.elf
        profile replaced

        attach without_id no-id.elf
        cat no-id-rebuilt.elf >no-id.elf
        profile without_id

        cp "$ENCLAVE" cut.elf
        attach truncated cut.elf
        truncate -s 6000 cut.elf
        profile truncated

        cp "$ENCLAVE_FP" during.elf
        attach during during.elf
        start profiler sgxprof record -p ${pid[during]} -F 1999 -d 0.25 -o during.data
        await profiler ^Recording
        : >during.elf
        finish profiler
        finish during
    "#;
    lab.in_guest(counted(), &[STEPS, script].concat());
    for name in ["patched", "gone", "replaced", "without_id", "truncated"] {
        workers(&lab, name).expect(98.0, "whole, with no wrong name", whole_with_no_wrong_name);
        let summary = lab.summary(&format!("{name}.json"));
        assert_eq!(summary.enclaves[0].images[0].path, None, "{name}");
        assert!(summary.notices.iter().any(|it| it.contains("--image")), "{summary:?}");

        // A file that is named afterwards counts if it is the one that ran.
        let report = |options| {
            lab.here(&format!("sgxprof report -i {name}.data {options} >report"));
            lab.read("report")
        };
        let [right, wrong] = ["--image wrong --image right", "--image wrong"].map(report);
        assert!(right.contains("share_") && !right.contains("--image"), "{right}");
        assert!(wrong.contains("None of the given files") && !wrong.contains("wrong_"), "{wrong}");
        assert!(name == "gone" || !wrong.contains("share_"), "{wrong}");
    }
    workers(&lab, "during").expect(98.0, "whole", whole_in_enclave);
    workers(&lab, "gone").expect(98.0, "with the exported name", |it| it.has("enclave_main"));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_stripped_image_gets_its_symbols_from_elsewhere_or_has_none() {
    let lab = Lab::new().without_kernel_names();
    let ids = ["link", "by_id", "folder", "none"].into_iter().zip(["11", "22", "33", "44"]);
    for (name, id) in ids {
        let id = format!("-Wl,--build-id=0x{}", id.repeat(20));
        Workloads::Enclave.build_as(&lab.path(name), &[id]).unwrap();
    }
    Workloads::Enclave.build_as(&lab.path("checksum"), &["-Wl,--build-id=none"]).unwrap();
    lab.here(
        r#"
        mkdir -p lib/debug/.build-id/22 symbols/deep .debug
        objcopy --only-keep-debug by_id lib/debug/.build-id/22/$(printf 22%.0s {1..19}).debug
        objcopy --only-keep-debug folder 'symbols/deep/any name'
        for file in link checksum none; do objcopy --only-keep-debug $file $file.debug; done
        strip by_id folder
        for file in link checksum none; do objcopy --strip-all --add-gnu-debuglink=$file.debug $file; done
        objcopy --only-keep-debug "$ENCLAVE_FP" none.debug
        cp none.debug symbols/another
        "#,
    );
    // The machine's /usr may have no folder for debug files, and cannot be changed.
    let script = r#"
        for name in link checksum; do attach $name $name; profile $name; done
        for name in folder none; do attach $name $name; profile $name --image symbols; done
        mkdir /run/lib
        for entry in /usr/lib/*; do
            if [[ -d $entry && ! -L $entry ]]; then
                mkdir "/run/lib/${entry##*/}"
                mount --bind "$entry" "/run/lib/${entry##*/}"
            elif [[ -L $entry ]]; then
                cp -P "$entry" /run/lib
            fi
        done
        mkdir -p /run/lib/debug
        mount --bind lib/debug /run/lib/debug
        mount --rbind /run/lib /usr/lib
        attach by_id by_id
        profile by_id
    "#;
    lab.in_guest(counted(), &[STEPS, script].concat());
    for name in ["link", "checksum", "folder", "by_id"] {
        workers(&lab, name).expect(98.0, "whole", whole_in_enclave);
    }
    workers(&lab, "none").expect(98.0, "whole, with no name", |sample| {
        whole_with_no_wrong_name(sample) && sample.user_leaf() == "[unknown]"
    });
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn lld_gives_the_profile_that_bfd_gives_also_at_base_zero() {
    let lab = Lab::new().without_kernel_names();
    Workloads::Enclave.build_as(&lab.path("bfd.elf"), &["-fuse-ld=bfd"]).unwrap();
    Workloads::Enclave.build_as(&lab.path("lld.elf"), &with_lld().unwrap()).unwrap();
    let runs = ["bfd.elf", "lld.elf", "lld.elf --base-zero --image-gap-pages 16"]
        .map(|image| format!("-F 9999 -- enclave-host {image} shares --rounds 1500"));
    for run in lab.record(counted(), runs.each_ref().map(String::as_str)) {
        let workers = run.profile.workers().at_least(2000);
        workers.expect(98.0, "whole", whole_in_enclave);
        expect_shares(&workers);
    }
}
