#!/bin/bash
# Builds this folder's program with the SDK in $SGX_SDK, as `host` and `enclave.signed.so` in FOLDER.
# Usage: build.sh hardware|simulation|aex-notify FOLDER [calls|memory]
# With `calls` it builds tests/edl-app instead, and with `memory` tests/memory-app.
set -eu
source=$(dirname "$(realpath "$0")") sim= defines= notify=0
case $1 in
simulation) sim=_sim defines=-DSIMULATION ;;
aex-notify) notify=1 ;;
esac
edl=$source/app.edl code=$source threads=2 outside= inside=
if [[ ${3:-} ]]; then
    edl=$source/calls/calls.edl code=$source/../edl-app threads=10
    outside=-lsgx_uswitchless inside=-lsgx_tswitchless
fi
if [[ ${3:-} == memory ]]; then code=$source/../memory-app; fi
name=$(basename "$edl" .edl)
mkdir -p "$2"
cd "$2"
flags=(-O2 -fno-optimize-sibling-calls -Wall $defines -I. -I"${edl%/*}" -I"$SGX_SDK/include" -L"$SGX_SDK/lib64")

"$SGX_SDK/bin/x64/sgx_edger8r" --search-path "$code:$SGX_SDK/include" "$edl"
cc "${flags[@]}" "$code/host.c" "${name}_u.c" -o host -Wl,--whole-archive $outside -Wl,--no-whole-archive \
    -Wl,--disable-new-dtags,-rpath,"$SGX_SDK/lib64" "-lsgx_urts$sim"
cc "${flags[@]}" -nostdinc -I"$SGX_SDK/include/tlibc" -fvisibility=hidden -fpie \
    "$code/enclave.c" "${name}_t.c" -o enclave.so -nostdlib \
    -Wl,--whole-archive $inside "-lsgx_trts$sim" -Wl,--no-whole-archive \
    -Wl,--start-group -lsgx_tstdc -lsgx_tcxx -lsgx_tcrypto "-lsgx_tservice$sim" -Wl,--end-group \
    -Wl,-Bstatic,-Bsymbolic,--no-undefined,-pie,-eenclave_entry,--export-dynamic \
    -Wl,--defsym,__ImageBase=0,--gc-sections,-z,noexecstack

sed "s/Notify>0/Notify>$notify/; s/Num>2/Num>$threads/" "$source/enclave.xml" >enclave.xml
openssl genrsa -3 -out key.pem 3072
"$SGX_SDK/bin/x64/sgx_sign" sign -key key.pem -config enclave.xml -enclave enclave.so -out enclave.signed.so
