// A shared library that Open Enclave loads into the enclave.
#include "spin.h"

FRAME static void module_leaf(long steps) {
    SPIN(steps);
}

// The loader refuses a module that has no relocation.
static void (*volatile leaf)(long) = module_leaf;

__attribute__((visibility("default"))) void module_work(long steps) {
    leaf(steps);
}
