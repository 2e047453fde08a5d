//! What is missing, damaged or from another build is never used, and gets a note.

use super::*;

#[test]
#[ignore = "needs root or the emulator: run with cargo xtask test"]
fn each_problem_has_a_note_whose_advice_works() {
    let lab = lab_with_tools();
    let forms = "linked linked_no_id dwz_relative dwz_standard dwo4 dwo5 dwp4 zlib frame_zstd mini";
    let script = format!(
        r#"build_forms {forms}
        mkdir aside other
        for form in {forms}; do cp -r forms/$form aside; done
        rm forms/{{linked/linked.debug,dwz_relative/.dwz/common,dwo4/app.dwo,dwp4/dwp4.dwp}}
        sed 's/stir/whisk/g' "$SOURCES/work.h" >other/work.h
        cp "$SOURCES"/*.c other
        (cd other; SOURCES=$PWD build_forms linked_no_id dwz_standard dwo5)
        for file in linked_no_id/linked_no_id.debug dwz_standard/.dwz/common dwo5/app.dwo; do
            cp {{other/,}}forms/$file
        done
        damage() {{
            at=$(readelf -SW forms/$1/$1 | sed -n "s/.* $2  *[A-Z]*  *[0-9a-f]* \([0-9a-f]*\) .*/\1/p")
            printf damage | dd of=forms/$1/$1 bs=1 seek=$((0x$at + 24)) conv=notrunc status=none
        }}
        damage zlib .debug_info
        damage frame_zstd .debug_frame
        damage mini .gnu_debugdata"#
    );
    run(&lab, &script);
    record(&lab, forms);
    let reports = "report $form --comm $form; report $form-given --comm $form --image aside/$form";
    run(&lab, &format!("for form in {forms}; do {reports}; done"));
    for (form, words) in [
        ("linked", "linked.debug was not found"),
        ("linked_no_id", "linked_no_id.debug is damaged or from another build"),
        ("dwz_relative", ") was not found"),
        ("dwz_standard", ") is damaged or from another build"),
        ("dwo4", "app.dwo was not found"),
        ("dwo5", "app.dwo is damaged or from another build"),
        ("dwp4", "app.dwo was not found"),
    ] {
        let notes = lab.read(&format!("{form}.notes"));
        assert!(notes.contains(words) && notes.contains("--image"), "{form}: {notes}");
        expect_stacks(&lab, form, WITHOUT_INLINED);
        expect_stacks(&lab, &format!("{form}-given"), WITH_INLINED);
        assert!(!lab.read(&format!("{form}-given.notes")).contains(form), "{form}");
    }
    for (form, words) in [
        ("zlib", "The DWARF of zlib cannot be read: .debug_info: its compressed data is damaged"),
        ("frame_zstd", ".debug_frame of frame_zstd cannot be read"),
        ("mini", ".gnu_debugdata of mini cannot be read"),
    ] {
        let notes = lab.read(&format!("{form}.notes"));
        assert!(notes.contains(words), "{form}: {notes}");
    }
}

#[test]
#[ignore = "needs root or the emulator: run with cargo xtask test"]
fn a_part_that_the_target_may_not_read_is_not_copied() {
    let lab = lab_with_tools();
    run(&lab, "build_forms dwo5 dwz_relative");
    lab.as_root(
        r#"lab=$PWD; cd "$(mktemp -d)"; chmod 755 .; cp -r "$lab"/forms/* .
        chmod -R a+rX .; chmod 700 "$lab/forms"; chmod 600 dwo5/app.dwo dwz_relative/.dwz/common
        sgxprof record -F 1999 -o "$lab/perf.data" -- setpriv --reuid 65534 --regid 65534 \
            --clear-groups sh -c 'dwo5/dwo5; dwz_relative/dwz_relative'
        find "$lab/.debug" -type f -name 'dw[oz]-*' -printf '%f\n' | cut -c-3 >"$lab/parts"
        rm -r "$PWD""#,
    );
    // This is repeat.dwo.
    assert_eq!(lab.read("parts"), "dwo\n");
}
