/* Spins for ever below so many small frames that its samples are large, and yet quick to take:
 * the whole stack lies within the 8 KiB that the kernel copies. */
#include <stdio.h>

enum { DEPTH = 400 };

static volatile int keep_going = 1;

static __attribute__((noipa)) void descend(int depth)
{
    if (depth > 1)
        descend(depth - 1);
    while (keep_going)
        ;
}

int main(void)
{
    puts("ready");
    fflush(stdout);
    descend(DEPTH);
}
