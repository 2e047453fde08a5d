/* Calls functions through each kind of stub. Build it with -fno-builtin. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

static long chosen(long value) { return value + 1; }
static long (*choose(void))(long) { return chosen; }
long indirect(long) __attribute__((ifunc("choose")));

/* A function whose address is taken has its stub in .plt.got. */
long (*volatile taken)(long);

__attribute__((noinline)) long caller(void) {
    long sum = 0;
    for (int turn = 0; turn < 100000; turn++)
        sum += labs(turn) + (long)strlen("stub") + indirect(turn);
    return sum;
}

int main(void) {
    volatile long sum = 0;
    taken = labs;
    while (clock() < CLOCKS_PER_SEC / 10)
        sum += caller();
}
