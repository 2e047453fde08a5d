/* The workloads that cross the enclave's boundary. */
#include "runtime.h"

enum { PAGE = 4096, FRESH_PAGES = 512 };

static FRAME void work_inside(word turns) { spin(turns); }

/* Works inside, and then has the host work as long. The parameter is the mean number of turns. */
FRAME void ocalls(struct run *run)
{
    word mean = run->parameter ? run->parameter : 100000;
    word turns = mean / 2 + 1 + random_below(run, mean);
    work_inside(turns);
    ocall(run, OCALL_WORK, turns);
}

static FRAME void handler_leaf(word turns) { spin(turns); }

FRAME void handle_exception(struct run *run)
{
    handler_leaf(2000000 + random_below(run, 2000000));
}

static FRAME void raise_exception(void)
{
    spin(1);
    __asm__ volatile("ud2" : : : "memory");
}

/* Spends its time in an exception handler, where an interrupt raises CSSA to 2. */
FRAME void exceptions(struct run *run)
{
    (void)run;
    raise_exception();
}

static FRAME void touch_pages(volatile char *start, word pages)
{
    spin(1);
    for (word page = 0; page < pages; page++)
        start[page * PAGE] = 1;
}

/* Spends its time in the kernel: each write to a fresh host page is an AEX and a page fault. */
FRAME void page_faults(struct run *run)
{
    touch_pages((char *)ocall(run, OCALL_FRESH_PAGES, FRESH_PAGES), FRESH_PAGES);
}

/* Writes to each page of the heap. With a heap larger than the EPC, the enclave pages. */
FRAME void heap_walk(struct run *run)
{
    const struct host *host = ((struct context *)run)->host;
    const struct thread *thread = thread_of(host);
    touch_pages((char *)(host->tcs + thread->heap), thread->heap_size / PAGE);
}
