// What tests/edl-app's enclave needs of the Intel SGX SDK.
#include <sgx_thread.h>
#include <sgx_trts_exception.h>

typedef sgx_thread_mutex_t Mutex;
#define MUTEX_INITIALIZER SGX_THREAD_MUTEX_INITIALIZER
#define lock sgx_thread_mutex_lock
#define unlock sgx_thread_mutex_unlock

static int skip_cpuid(sgx_exception_info_t *info) {
    info->cpu_context.rip += 2;
    return EXCEPTION_CONTINUE_EXECUTION;
}

static void emulate_cpuid(void) { sgx_register_exception_handler(1, skip_cpuid); }
