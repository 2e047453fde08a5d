// A host for the enclave of tests/edl-app. Eight threads make ECALLs that wait 5 ms in an OCALL, and
// repeat each one that fails for want of a thread slot.
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "calls_u.h"
#include "outside.h"

enum { THREADS = 8, CALLS = 20 };
static Enclave enclave;

void quick(void) {}
void fast_out(void) {}
void nap(int milliseconds) {}
void call_back(int steps) {}
void work_outside(int steps) { usleep(5000); }

static void *make_calls(void *unused) {
    for (int call = 0; call < CALLS; call++)
        while (share_work(enclave, 100000)) {}
    return NULL;
}

int main(void) {
    if (load("debug", 0, &enclave)) return 1;
    pthread_t threads[THREADS];
    for (int at = 0; at < THREADS; at++)
        if (pthread_create(&threads[at], NULL, make_calls, NULL)) return 1;
    for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
    return unload(enclave);
}
