// What tests/edl-app's host needs of the Intel SGX SDK.
#include <sgx_urts.h>
#include <sgx_uswitchless.h>

typedef sgx_enclave_id_t Enclave;
#define unload sgx_destroy_enclave

static int load(const char *mode, int has_workers, Enclave *enclave) {
    sgx_uswitchless_config_t workers = SGX_USWITCHLESS_CONFIG_INITIALIZER;
    // A caller waits for a worker that shares its CPU, and does not fall back.
    workers.retries_before_fallback = workers.retries_before_sleep = 1 << 30;
    const void *features[32] = {[SGX_CREATE_ENCLAVE_EX_SWITCHLESS_BIT_IDX] = has_workers ? &workers : NULL};
    return sgx_create_enclave_ex("enclave.signed.so", strcmp(mode, "production") != 0, NULL, NULL, enclave,
                                 NULL, has_workers ? SGX_CREATE_ENCLAVE_EX_SWITCHLESS : 0, features);
}
