#!/bin/sh
# Builds host, enclave.signed and libmodule.so in the working folder, with an installed Open Enclave.
# With the argument `calls` it builds tests/edl-app instead, and with `memory` tests/memory-app.
# Those have no module.
set -eu
app=$(dirname "$0")
include=$(pkg-config --variable=includedir oehost-gcc)
cc="gcc -O2 -fno-optimize-sibling-calls -I."
inside=$(pkg-config --cflags oeenclave-gcc)

if [ "${1:-}" = calls ]; then
    name=calls edl=$app/calls code=$app/../edl-app module=
elif [ "${1:-}" = memory ]; then
    name=calls edl=$app/calls code=$app/../memory-app module=
else
    name=app edl=$app code=$app module=libmodule.so
    $cc $inside -fPIC -shared -nostdlib -Wl,--build-id -o $module "$app/module.c"
fi
oeedger8r --search-path "$include" --search-path "$include/openenclave/edl/sgx" --search-path "$code" \
    "$edl/$name.edl"
$cc $inside -I"$edl" -o enclave "$code/enclave.c" ${name}_t.c $module \
    $(pkg-config --libs oeenclave-gcc) $(pkg-config --variable=mbedtlslibs oeenclave-gcc) -lgcc
$cc -I"$edl" -o host "$code/host.c" ${name}_u.c $(pkg-config --cflags --libs oehost-gcc)
openssl genrsa -3 -out key.pem 3072
oesign sign --enclave-image enclave --key-file key.pem
