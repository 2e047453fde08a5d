/* Three leaves take 60%, 30% and 10% of the time, ten frames below `shares`. */
#include "workload.h"

static FRAME void share_60(word unit) { spin(6 * unit); }
static FRAME void share_30(word unit) { spin(3 * unit); }
static FRAME void share_10(word unit) { spin(unit); }

static FRAME void level_9(word unit)
{
    share_60(unit);
    share_30(unit);
    share_10(unit);
}

/* Frames differ in size, so that only the right unwind rule finds the caller. */
#define LEVEL(level, next)                          \
    static FRAME void level_##level(word unit)      \
    {                                               \
        volatile word locals[3 * level];            \
        locals[0] = unit;                           \
        level_##next(locals[0]);                    \
    }

LEVEL(8, 9)
LEVEL(7, 8)
LEVEL(6, 7)
LEVEL(5, 6)
LEVEL(4, 5)
LEVEL(3, 4)
LEVEL(2, 3)
LEVEL(1, 2)

FRAME void shares(struct run *run)
{
    level_1(10000 + random_below(run, 10000));
}
