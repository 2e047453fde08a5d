// host ENCLAVE MODE ROUNDS WORKLOAD...
// MODE is debug, production or simulation. It prints "ready", and starts at a line or the end of
// its input.
#include <openenclave/host.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "app_u.h"
#include "spin.h"

void work_outside(long steps) {
    SPIN(steps);
}

static void check(oe_result_t result) {
    if (result == OE_OK) return;
    fprintf(stderr, "%s\n", oe_result_str(result));
    exit(1);
}

FRAME static void run_workload(oe_enclave_t *enclave, const char *name, long rounds) {
    if (!strcmp(name, "compute")) check(compute(enclave, rounds));
    else if (!strcmp(name, "call_out")) check(call_out(enclave, rounds));
    else if (!strcmp(name, "raise_faults")) check(raise_faults(enclave, rounds));
    else check(OE_NOT_FOUND);
}

int main(int argc, char **argv) {
    if (argc < 5) check(OE_INVALID_PARAMETER);
    uint32_t flags = strcmp(argv[2], "production") ? OE_ENCLAVE_FLAG_DEBUG : 0;
    if (!strcmp(argv[2], "simulation")) flags |= OE_ENCLAVE_FLAG_SIMULATE;
    oe_enclave_t *enclave;
    check(oe_create_app_enclave(argv[1], OE_ENCLAVE_TYPE_SGX, flags, NULL, 0, &enclave));
    puts("ready");
    fflush(stdout);
    getchar();
    for (int next = 4; next < argc; next++) run_workload(enclave, argv[next], atol(argv[3]));
    puts("done");
    check(oe_terminate_enclave(enclave));
}
