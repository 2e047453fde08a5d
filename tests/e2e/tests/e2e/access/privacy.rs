//! What docs/safety.md says of the files.

use std::fs;
use std::os::unix::fs::MetadataExt;

use e2e::Lab;

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn only_dwarf_copies_memory_and_only_the_owner_can_read_any_file() {
    let lab = Lab::new();
    lab.as_root(
        r#"
        umask 0
        # A random layout can leave an absent page below the environment, and the copy ends at one.
        for mode in auto dwarf,65000; do
            KEY=in-the-environment setarch -R sgxprof record --call-graph $mode -o ${mode%,*}.data \
                --summary ${mode%,*}.json --pack -- env WORD=on-the-command-line program shares 0.2
            for format in html json folded svg pprof; do
                sgxprof report -i ${mode%,*}.data --format $format -o ${mode%,*}.report.$format
            done
        done
        gzip -d <dwarf.report.pprof >dwarf.report.proto
        gzip -d <dwarf.data.tar.gz >dwarf.tar
        holders() { grep -rl -- "$1" | sort | xargs; }
        environment=$(holders in-the-environment) words=$(holders on-the-command-line)
        rm dwarf.report.proto dwarf.tar
        open=$(find . -type f -perm /077)
        printf '%s\n' "$environment" "$words" "$open" >found
        "#,
    );
    let found = lab.read("found");
    let [environment, words, open] = Vec::from_iter(found.lines())[..] else { panic!("{found}") };
    println!("{found}");
    assert_eq!(environment, "dwarf.data dwarf.tar");
    for file in ["auto.data", "auto.report.html", "auto.report.json"] {
        assert!(words.split(' ').any(|it| it == file), "{words}");
    }
    assert!(![".folded", ".svg", ".proto"].iter().any(|it| words.contains(it)), "{words}");
    assert_eq!(open, "");
    assert_eq!(fs::metadata(lab.path("auto.data")).unwrap().mode() & 0o777, 0o600);
}
