// An enclave for the Intel SGX SDK. Each ECALL but `empty` does its work under `outer` and `inner`.

#include <sgx_trts_aex.h>
#include <sgx_trts_exception.h>
#include <sgx_utils.h>
#include <stdlib.h>
#include <string.h>

#include "app_t.h"

#define FRAME __attribute__((noipa))

static volatile unsigned sink;

FRAME static void spin(unsigned rounds) {
    while (rounds--) sink++;
}

FRAME static void inner(void (*step)(void)) {
    for (int round = 0; round < 100; round++) step();
}

FRAME static void outer(void (*step)(void)) { inner(step); }

// The SDK's string functions are assembly.
FRAME static void shuffle(void) {
    static char text[8192];
    memmove(text + 8, text, sizeof text - 8 - sink % 2);
    spin(1000);
}

FRAME static void call_out(void) {
    if (work_outside(100) != SGX_SUCCESS) abort();
}

FRAME static void report(void) {
    sgx_report_t report;
    if (sgx_create_report(NULL, NULL, &report) != SGX_SUCCESS) abort();
}

// A division by zero, since the simulator delivers no #UD.
FRAME static void divide(void) {
    unsigned low = 1, high = 0;
    __asm__ volatile("div %%ecx" : "+a"(low), "+d"(high) : "c"(0));
}

FRAME static int on_exception(sgx_exception_info_t *info) {
    spin(1000);
    info->cpu_context.rip += 2;
    return EXCEPTION_CONTINUE_EXECUTION;
}

static void with_handler(void (*step)(void)) {
    void *handler = sgx_register_exception_handler(1, on_exception);
    if (!handler) abort();
    outer(step);
    sgx_unregister_exception_handler(handler);
}

void compute(void) { outer(shuffle); }

void empty(void) {}

void ocalls(void) { outer(call_out); }

void reports(void) { outer(report); }

void exceptions(void) { with_handler(divide); }

#ifdef SIMULATION
void notified(void) { abort(); }
#else
FRAME static void on_notification(const sgx_exception_info_t *info, const void *unused) {
    (void)info, (void)unused;
    spin(1000);
}

// Under AEX-Notify the time after each fault goes to the SDK's mitigation and to `on_notification`.
FRAME static void divide_and_spin(void) {
    divide();
    spin(1000);
}

void notified(void) {
    sgx_aex_mitigation_node_t node;
    if (sgx_register_aex_handler(&node, on_notification, NULL) != SGX_SUCCESS) abort();
    with_handler(divide_and_spin);
    sgx_unregister_aex_handler(on_notification);
}
#endif
