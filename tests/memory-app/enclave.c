#include "amounts.h"
#include "calls_t.h"
#include "inside.h"

static void pause_outside(void) { doze(); }

void use(size_t heap_bytes, size_t stack_bytes, int threads) {
    (void)emulate_cpuid;
    meet(threads, pause_outside);
    if (heap_bytes) use_heap(heap_bytes);
    if (stack_bytes) use_stack(stack_bytes);
}
