// What tests/edl-app's host needs of Open Enclave.
#include <openenclave/host.h>

typedef oe_enclave_t *Enclave;
#define unload oe_terminate_enclave

static int load(const char *mode, int has_workers, Enclave *enclave) {
    uint32_t flags = strcmp(mode, "production") ? OE_ENCLAVE_FLAG_DEBUG : 0;
    if (!strcmp(mode, "simulation")) flags |= OE_ENCLAVE_FLAG_SIMULATE;
    oe_enclave_setting_context_switchless_t workers = {1, 1};
    oe_enclave_setting_t setting = {OE_ENCLAVE_SETTING_CONTEXT_SWITCHLESS, {&workers}};
    return oe_create_calls_enclave("enclave.signed", OE_ENCLAVE_TYPE_SGX, flags,
                                   has_workers ? &setting : NULL, has_workers, enclave);
}
