/* A workload whose functions touch known amounts of the heap. */
#include "runtime.h"

enum { PAGE = 4096 };

#define WALK(access)                              \
    spin(1);                                      \
    for (word page = 0; page < pages; page++)     \
    access

static FRAME void write_one_part(volatile char *start, word pages) { WALK(start[page * PAGE] = 1); }
static FRAME void read_two_parts(volatile char *start, word pages) { WALK((void)start[page * PAGE]); }
static FRAME void write_five_parts(volatile char *start, word pages) { WALK(start[page * PAGE] = 5); }
static FRAME void write_all_again(volatile char *start, word pages) { WALK(start[page * PAGE] = 8); }

/* The parameter is the number of pages in one part. The heap must hold eight parts. */
FRAME void first_touches(struct run *run)
{
    const struct host *host = ((struct context *)run)->host;
    char *heap = (char *)(host->tcs + thread_of(host)->heap);
    word part = run->parameter;
    write_one_part(heap, part);
    read_two_parts(heap + part * PAGE, 2 * part);
    write_five_parts(heap + 3 * part * PAGE, 5 * part);
    write_all_again(heap, 8 * part);
}
