/* Two tenants take 70% and 30% of the time. Each has a function of its own, so that a sample's stack
 * tells which label is right. It needs no C library, and builds for every runtime. */
#ifndef SCOPE
#define SCOPE
#endif

/* So that no variable lies at the start of the block, and the block's size needs rounding. */
__thread volatile char label_padding[5] __attribute__((aligned(32))) = "pad";

SCOPE __thread volatile unsigned long request_id;
SCOPE __thread volatile int balance = 1;
SCOPE __thread const char *volatile tenant;
SCOPE __thread volatile char tenant_name[12];
int not_per_thread;

#define WORK(name)                                                        \
    __attribute__((noipa)) static void name(unsigned long turns)          \
    {                                                                     \
        __asm__ volatile("1: dec %0; jnz 1b" : "+r"(turns) : : "cc");     \
    }
WORK(work_for_first)
WORK(work_for_second)

static void label(unsigned long id, int amount, const char *name)
{
    request_id = id;
    balance = amount;
    tenant = name;
    for (unsigned at = 0; at < sizeof tenant_name; at++)
        if (!(tenant_name[at] = name[at]))
            break;
}

/* Takes 20 instructions for each `unit`. */
__attribute__((visibility("default"))) void serve(unsigned long unit, const char *first, const char *second)
{
    label(70, -7, first);
    work_for_first(7 * unit);
    label(30, 3, second);
    work_for_second(3 * unit);
}

/* Rounds vary in length, so that they cannot keep step with a sampling timer. */
__attribute__((visibility("default"))) void serve_rounds(unsigned long rounds)
{
    while (rounds--)
        serve(10000 + rounds * rounds * 7919 % 10007, "alice", "bob");
}
