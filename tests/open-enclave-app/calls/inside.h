// What tests/edl-app's enclave needs of Open Enclave.
#include <openenclave/enclave.h>
#include <pthread.h>

typedef pthread_mutex_t Mutex;
#define MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#define lock pthread_mutex_lock
#define unlock pthread_mutex_unlock

// The runtime does that by itself.
static void emulate_cpuid(void) {}

// Product, version, debug allowed, heap pages, stack pages, threads.
OE_SET_ENCLAVE_SGX(1, 1, true, 64, 16, 10);
