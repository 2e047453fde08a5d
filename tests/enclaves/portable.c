/* The workloads that run both inside an enclave and as an ordinary program. */
#include "workload.h"

FRAME void empty(struct run *run)
{
    run->state++;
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
