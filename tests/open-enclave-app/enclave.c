// Each workload is an ECALL. A round is about a million instructions.
#include <mbedtls/sha256.h>
#include <openenclave/enclave.h>

#include "app_t.h"
#include "spin.h"

void module_work(long steps);

FRAME static void hash_page(void) {
    static unsigned char page[8192];
    mbedtls_sha256_ret(page, sizeof page, page, 0);
}

void compute(long rounds) {
    while (rounds--) {
        hash_page();
        module_work(100000);
    }
}

FRAME static void work_inside(long steps) {
    SPIN(steps);
}

void call_out(long rounds) {
    for (long call = 0; call < 20 * rounds; call++) {
        work_inside(4000);
        work_outside(4000);
    }
}

FRAME static uint64_t on_fault(oe_exception_record_t *record) {
    work_inside(40000);
    record->context->rip += 2;
    return OE_EXCEPTION_CONTINUE_EXECUTION;
}

// A leaf with no frame, whose caller can be found only from its rsp.
FRAME static void fault(void) {
    __asm__ volatile("ud2");
}

void raise_faults(long rounds) {
    oe_add_vectored_exception_handler(false, on_fault);
    for (long count = 0; count < 4 * rounds; count++) fault();
    oe_remove_vectored_exception_handler(on_fault);
}

// Product, version, debug allowed, heap pages, stack pages, threads.
OE_SET_ENCLAVE_SGX(1, 1, true, 64, 16, 2);
