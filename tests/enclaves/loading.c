/* The workloads that put code into the heap, as a JIT or a library OS does. Nothing is mapped for
 * it, so the kernel has nothing to report. They need an executable heap. */
#include "runtime.h"

enum { ELF_ENTRY = 24 };

typedef void loaded_code(word turns);

static inline __attribute__((always_inline)) char *heap_of(struct run *run, word *size)
{
    const struct host *host = ((struct context *)run)->host;
    *size = thread_of(host)->heap_size;
    return (char *)(host->tcs + thread_of(host)->heap);
}

/* Runs a loop that belongs to no image, at the heap's end. */
FRAME void jit(struct run *run)
{
    word size;
    volatile word *code = (word *)(heap_of(run, &size) + size) - 2;
    /* push %rbp; mov %rsp, %rbp; 1: dec %rdi; jnz 1b; pop %rbp; ret */
    if (!code[0]) {
        code[0] = 0x75cfff48e5894855;
        code[1] = 0xc35dfb;
    }
    ((loaded_code *)code)(100000 + random_below(run, 100000));
}

static FRAME void load_next(struct run *run, volatile word *heap, word size)
{
    const word *file = (const word *)ocall(run, OCALL_NEXT_PLUGIN, size);
    for (word index = 0; index < size / sizeof(word); index++)
        heap[index] = file[index];
}

static FRAME void call_first(loaded_code *entry, word turns) { entry(turns); }
static FRAME void call_second(loaded_code *entry, word turns) { entry(turns); }

/* Loads the host's two plugins in turn to one address, and runs each for `parameter` turns. The
 * caller tells which one is running. */
FRAME void plugins(struct run *run)
{
    word size;
    char *heap = heap_of(run, &size);
    load_next(run, (word *)heap, size);
    call_first((loaded_code *)(heap + *(volatile word *)(heap + ELF_ENTRY)), run->parameter);
    load_next(run, (word *)heap, size);
    call_second((loaded_code *)(heap + *(volatile word *)(heap + ELF_ENTRY)), run->parameter);
}
