/* The workloads that run both inside an enclave and as an ordinary program. */
#include "workload.h"

/* Does next to nothing. With a parameter, one round in 32 takes up to that many turns, so that a
 * loop of calls cannot keep step with a sampling timer. */
FRAME void empty(struct run *run)
{
    if (run->parameter && random_below(run, 32) == 0)
        spin(1 + random_below(run, run->parameter));
}

workload *find_portable_workload(const char *name)
{
    OFFER(empty);
    OFFER(shares);
    OFFER(trees);
    OFFER(recursion);
    OFFER(demo);
#ifdef __x86_64__
    OFFER(odd_frames);
    OFFER(missing_table);
    OFFER(misaligned_pointer);
    OFFER(circular_pointer);
#endif
    return 0;
}
