#!/bin/sh
# Builds host, enclave.signed and libmodule.so in the working folder, with an installed Open Enclave.
set -eu
app=$(dirname "$0")
include=$(pkg-config --variable=includedir oehost-gcc)
cc="gcc -O2 -fno-optimize-sibling-calls -I."
inside=$(pkg-config --cflags oeenclave-gcc)

oeedger8r --search-path "$include" --search-path "$include/openenclave/edl/sgx" "$app/app.edl"
$cc $inside -fPIC -shared -nostdlib -Wl,--build-id -o libmodule.so "$app/module.c"
$cc $inside -o enclave "$app/enclave.c" app_t.c libmodule.so \
    $(pkg-config --libs oeenclave-gcc) $(pkg-config --variable=mbedtlslibs oeenclave-gcc) -lgcc
$cc -o host "$app/host.c" app_u.c $(pkg-config --cflags --libs oehost-gcc)
openssl genrsa -3 -out key.pem 3072
oesign sign --enclave-image enclave --key-file key.pem
