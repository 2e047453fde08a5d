//! Files that share a build id keep their own names, in perf and in `report`, and `sgxprof cache`.

use e2e::Lab;

/// `build NAME FILE OPTIONS...` makes a program that spends its time in the function NAME. All have
/// one build id, and names of one length give one layout and size.
const BUILD: &str = r#"
    build() {
        echo "__attribute__((noipa)) void $1(void) { for (volatile long i = 0; i < 1e8; i++); }
              int main(void) { $1(); }" >program.c
        cc -O1 -Wl,--build-id=0x$(printf 5a%.0s {1..20}) -o built "${@:3}" program.c
        cp built $2
    }
    split() {
        objcopy --only-keep-debug $1 $1.debug
        objcopy --strip-all --add-gnu-debuglink=$1.debug $1
    }
"#;

/// The functions of ours that a text names.
fn functions(text: &str) -> Vec<&str> {
    let words = text.split(|it: char| !it.is_alphanumeric() && it != '_');
    let mut names = Vec::from_iter(words.filter(|it| it.starts_with("ours_")));
    names.sort_unstable();
    names.dedup();
    names
}

#[track_caller]
fn expect_in_report(lab: &Lab, arguments: &str, names: &[&str]) {
    lab.here(&format!("sgxprof report --format folded -i {arguments} >folded"));
    assert_eq!(functions(&lab.read("folded")), names, "report -i {arguments}");
}

#[track_caller]
fn expect_in_both(lab: &Lab, file: &str, names: &[&str]) {
    expect_in_report(lab, file, names);
    let frames = lab.profile(file).samples.into_iter().flat_map(|it| it.frames);
    assert_eq!(
        functions(&String::from_iter(frames.map(|it| it.name + " "))),
        names,
        "perf, {file}"
    );
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn files_with_one_build_id_keep_their_names_through_packs_pruning_and_repair() {
    // Under root, `repair` opens a recorded path only if every user can.
    let lab = Lab::public();
    let script = r#"
        build ours_a a
        build ours_b b
        build ours_longer c -falign-functions=256
        for file in a b; do
            cp $file app
            sgxprof record -o $file.data --pack -- ./app
        done
        sgxprof record -o all.data -- sh -c './c; ./b; ./a'
        for name in d e; do
            build ours_$name split
            split split
            sgxprof record -o $name.data -- ./split
        done
        strip a -o bare
        sgxprof record -o bare.data -- ./bare
        cp b bare
    "#;
    lab.as_root(&[BUILD, script].concat());
    expect_in_both(&lab, "all.data", &["ours_a", "ours_b", "ours_longer"]);
    for name in ["a", "b", "d", "e"] {
        expect_in_both(&lab, &format!("{name}.data"), &[&format!("ours_{name}")]);
    }
    expect_in_both(&lab, "bare.data", &[]);
    expect_in_report(&lab, "bare.data --image c", &[]);
    expect_in_report(&lab, "bare.data --image a", &["ours_a"]);

    lab.here(
        "sgxprof cache >before
        sgxprof cache prune >usual
        sgxprof cache prune --all --dry-run >dry
        touch -d '8 days ago' .debug/.build-id/5a/5a5a5a*/
        sgxprof cache prune --older-than 1w >old
        sgxprof cache prune --max-size 0
        sgxprof cache >after",
    );
    for (file, words) in [
        ("before", "libc.so.6"),
        ("usual", "Removed nothing"),
        ("dry", "/split\n"),
        ("old", "Removed 1 image "),
        ("after", "holds no image"),
    ] {
        assert!(lab.read(file).contains(words), "{}", lab.read(file));
    }
    for (arguments, names) in [
        ("a.data", &[][..]),
        ("a.data --image .", &["ours_a"]),
        ("a.data.tar.gz", &["ours_a"]),
        ("b.data", &["ours_b"]),
        ("b.data.tar.gz", &["ours_b"]),
        ("d.data", &[]),
        ("e.data", &["ours_e"]),
    ] {
        expect_in_report(&lab, arguments, names);
    }

    lab.as_root("sgxprof record -o later.data -- ./c");
    lab.here("sgxprof repair a.data b.data e.data --image a");
    for (file, name) in
        [("a", "ours_a"), ("b", "ours_b"), ("e", "ours_e"), ("later", "ours_longer")]
    {
        expect_in_both(&lab, &format!("{file}.data"), &[name]);
    }
}
