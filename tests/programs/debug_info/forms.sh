# Each function builds the program $1 in the current folder, with its debug information in one form.
# $SOURCES is this folder. The folders $LLD and $MOLD hold those linkers.

compile() { "${CC:-cc}" -O2 -g -fno-optimize-sibling-calls "$@"; }
# An id of its own keeps each program from being found through another.
link() { compile -Wl,--build-id=uuid -o "$@"; }
build() {
    compile -c "$SOURCES"/{repeat,app}.c "${@:2}"
    link "$1" repeat.o app.o "${@:2}"
}
separate() {
    objcopy --only-keep-debug "$1" "$1.debug" "${@:3}"
    objcopy "$2" --add-gnu-debuglink="$1.debug" "$1"
}
NO_TABLES="-fno-asynchronous-unwind-tables -fno-unwind-tables"

frame() { build "$1" $NO_TABLES; }
frame_zstd() { frame "$1"; objcopy --compress-debug-sections=zstd "$1"; }
frame_gnu() { frame "$1"; objcopy --compress-debug-sections=zlib-gnu "$1"; }
frame_separate() { frame "$1"; separate "$1" --strip-all --compress-debug-sections=zlib; }
frame_mixed() {
    compile -c "$SOURCES/repeat.c"
    compile -c "$SOURCES/app.c" $NO_TABLES
    link "$1" repeat.o app.o
}

zlib() { build "$1" -Wl,--compress-debug-sections=zlib; }
zstd_mold() { build "$1" -B"$MOLD" -Wl,--compress-debug-sections=zstd; }
linked() { build "$1"; separate "$1" --strip-debug; }
linked_no_id() { build "$1" -Wl,--build-id=none; separate "$1" --strip-debug; }

shared() {
    build "$1"
    link sibling repeat.o app.o
    mkdir .dwz
    dwz "${@:2}" "$1" sibling
    rm sibling
}
dwz_absolute() { shared "$1" -m "$PWD/.dwz/common"; }
dwz_relative() { shared "$1" -m .dwz/common -r; }
dwz_standard() { shared "$1" -m .dwz/common -r --dwarf-5; }
dwz_separate() {
    shared "$1" -m .dwz/common -M ../.dwz/common
    separate "$1" --strip-all
    objcopy --compress-debug-sections=zlib .dwz/common
    mkdir .debug
    mv "$1.debug" .debug
}

dwo4() { build "$1" -gsplit-dwarf -gdwarf-4; }
dwo5() { build "$1" -gsplit-dwarf -gdwarf-5; }
dwo_types() { build "$1" -gsplit-dwarf -gdwarf-5 -fdebug-types-section -gz; }
dwo_separate() { dwo5 "$1"; separate "$1" --strip-all; }
dwp4() { dwo4 "$1"; dwp -o "$1.dwp" ./*.dwo; rm ./*.dwo; }

rust() {
    compile -c "$SOURCES/repeat.c"
    "$RUSTC" -O -g --edition 2024 -Cpanic=abort -Clink-arg=repeat.o -Clink-arg=-lc \
        "$SOURCES/app.rs" --crate-name app -o "$@"
}
rust_dwo() { rust "$1" -Csplit-debuginfo=unpacked; }
rust_dwp4() { rust "$1" -Csplit-debuginfo=packed; }
rust_dwp5() { rust "$1" -Csplit-debuginfo=packed -Cdwarf-version=5; }

# As on Fedora, the section has only the names that .dynsym lacks.
mini() {
    build "$1" -rdynamic
    objcopy --only-keep-debug "$1" "$1.full"
    objcopy -S -K leaf -K middle "$1.full" names
    xz names
    objcopy -S --add-section .gnu_debugdata=names.xz "$1"
    rm names.xz
}

stubs() { link "$1" -fno-builtin -fPIE "$SOURCES/stubs.c" "${@:2}"; }
plt() { stubs "$1" -pie -fcf-protection=none; }
plt_ibt() { stubs "$1" -pie -fcf-protection -Wl,-z,ibtplt; }
plt_static() { stubs "$1" -static; }
plt_lld() { stubs "$1" -pie -B"$LLD" -fuse-ld=lld; }
plt_lld_ibt() { stubs "$1" -pie -B"$LLD" -fuse-ld=lld -fcf-protection -Wl,-z,force-ibt 2>/dev/null; }
plt_mold() { stubs "$1" -pie -B"$MOLD"; }

# Builds each form that is named in a folder of its own, as forms/NAME/NAME.
build_forms() {
    for form; do
        mkdir -p "forms/$form"
        (cd "forms/$form"; "$form" "$form"; rm -f ./*.o)
    done
}
