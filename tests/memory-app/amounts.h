// Uses known amounts of heap and stack, and gives them back. Only a peak shows them afterwards.
#include <stdlib.h>

static void use_heap(size_t bytes) {
    char *volatile block = malloc(bytes);
    if (!block) abort();
    block[bytes - 1] = 1;
    free(block);
}

// It writes only the far end of its frame, so the pages before that look unused.
__attribute__((noipa)) static void use_stack(size_t bytes) {
    volatile char *frame = __builtin_alloca(bytes);
    frame[0] = 1;
}

// Returns once so many threads have called it.
static void meet(int threads, void (*pause)(void)) {
    static int arrived;
    __atomic_add_fetch(&arrived, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) < threads) pause();
}
