/* `work` spends its time in an inlined function, in a loop of its own and in a callee. */
static volatile unsigned long sink;

static inline __attribute__((always_inline)) void mix(int rounds)
{
    while (rounds--) sink = sink * 31 + 7; /* <b>inlined</b> */
}

__attribute__((noinline)) void helper(int rounds)
{
    while (rounds--) sink++;
}

__attribute__((noinline)) void work(int rounds)
{
    mix(rounds);
    for (int left = rounds; left; left--) sink ^= sink >> 3; /* own */
    helper(rounds); /* call */
    sink = 0;
}

int main(void)
{
    long clock(void);
    while (clock() < 400000) work(100000 + (sink & 1));
}
