/* The workload that has thread-local variables. Only a build with -DLABELS has it. */
#include "../label-app/work.c"
#include "runtime.h"

/* With parameter 1 the tenants have awkward names. */
FRAME void labels(struct run *run)
{
    /* The loader cannot know the base, so it leaves the distance from the TCS in the second word. */
    word tcs = ((struct context *)run)->host->tcs;
    __asm__ volatile("add %%fs:8, %0; mov %0, %%fs:0" : "+r"(tcs) : : "memory");

    word unit = 10000 + random_below(run, 10000);
    if (run->parameter)
        serve(unit, "a, \"b\"\n\033[2J\\\xff \xc3\xa9 ",
              "0123456789012345678901234567890123456789012345678901234567890123 and more");
    else
        serve(unit, "alice", "bob");
}
