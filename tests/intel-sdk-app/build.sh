#!/bin/bash
# Builds this folder's program with the SDK in $SGX_SDK, as `host` and `enclave.signed.so` in FOLDER.
# Usage: build.sh hardware|simulation|aex-notify FOLDER
set -eu
source=$(dirname "$(realpath "$0")") sim= defines= notify=0
case $1 in
simulation) sim=_sim defines=-DSIMULATION ;;
aex-notify) notify=1 ;;
esac
mkdir -p "$2"
cd "$2"
flags=(-O2 -fno-optimize-sibling-calls -Wall $defines -I. -I"$SGX_SDK/include" -L"$SGX_SDK/lib64")

"$SGX_SDK/bin/x64/sgx_edger8r" "$source/app.edl"
cc "${flags[@]}" "$source/host.c" app_u.c -o host \
    -Wl,--disable-new-dtags,-rpath,"$SGX_SDK/lib64" "-lsgx_urts$sim"
cc "${flags[@]}" -nostdinc -I"$SGX_SDK/include/tlibc" -fvisibility=hidden -fpie \
    "$source/enclave.c" app_t.c -o enclave.so -nostdlib \
    -Wl,--whole-archive "-lsgx_trts$sim" -Wl,--no-whole-archive \
    -Wl,--start-group -lsgx_tstdc -lsgx_tcxx -lsgx_tcrypto "-lsgx_tservice$sim" -Wl,--end-group \
    -Wl,-Bstatic,-Bsymbolic,--no-undefined,-pie,-eenclave_entry,--export-dynamic \
    -Wl,--defsym,__ImageBase=0,--gc-sections,-z,noexecstack

sed "s/Notify>0/Notify>$notify/" "$source/enclave.xml" >enclave.xml
openssl genrsa -3 -out key.pem 3072
"$SGX_SDK/bin/x64/sgx_sign" sign -key key.pem -config enclave.xml -enclave enclave.so -out enclave.signed.so
