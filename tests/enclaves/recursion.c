/* Works at the bottom of a recursion. The parameter is the depth, 300 by default.
 * A frame takes more than 144 bytes, so 300 of them take more than 40 KiB. */
#include "workload.h"

static FRAME void recursion_leaf(word turns) { spin(turns); }

static FRAME void recurse(word depth, word turns)
{
    volatile char locals[144];
    locals[0] = 0;
    if (depth > 1)
        recurse(depth - 1, turns);
    else
        recursion_leaf(turns);
    locals[1] = locals[0];
}

FRAME void recursion(struct run *run)
{
    recurse(run->parameter ? run->parameter : 300, 500000 + random_below(run, 500000));
}
