// Usage: host ECALL CPU_SECONDS
//
// Loads enclave.signed.so from the working folder, prints "ready", waits for a line or the end of
// its input, and repeats the ECALL. Nothing on the command line names the enclave.

#include <sgx_urts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "app_u.h"

typedef sgx_status_t Ecall(sgx_enclave_id_t);

static const struct {
    const char *name;
    Ecall *call;
    // Keeps the time between two looks at the clock alike.
    int batch;
} ECALLS[] = {
    {"compute", compute, 1},       {"empty", empty, 200},   {"ocalls", ocalls, 1},
    {"exceptions", exceptions, 1}, {"reports", reports, 1}, {"notified", notified, 1},
};

void work_outside(unsigned rounds) {
    static volatile unsigned sink;
    while (rounds--) sink++;
}

static void check(sgx_status_t status, const char *what) {
    if (status == SGX_SUCCESS) return;
    fprintf(stderr, "%s: error %#x\n", what, status);
    exit(1);
}

__attribute__((noipa)) static void repeat(sgx_enclave_id_t enclave, Ecall *call, int times) {
    while (times--) check(call(enclave), "the ECALL");
}

int main(int count, char **arguments) {
    for (size_t at = 0; count == 3 && at < sizeof ECALLS / sizeof *ECALLS; at++) {
        if (strcmp(ECALLS[at].name, arguments[1])) continue;
        sgx_enclave_id_t enclave;
        check(sgx_create_enclave("enclave.signed.so", 1, NULL, NULL, &enclave, NULL), "loading");
        puts("ready");
        fflush(stdout);
        getchar();
        clock_t end = clock() + atof(arguments[2]) * CLOCKS_PER_SEC;
        while (clock() < end) repeat(enclave, ECALLS[at].call, ECALLS[at].batch);
        check(sgx_destroy_enclave(enclave), "unloading");
        return 0;
    }
    fputs("usage: host ECALL CPU_SECONDS\n", stderr);
    return 2;
}
