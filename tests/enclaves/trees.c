/* Two call trees take turns every few hundred instructions.
 *
 * Their frames have the same sizes. Registers from one moment and a stack from another therefore
 * unwind without an error, into a chain that has names from both trees. */
#include "workload.h"

#define BRANCH(tree, level, next)                   \
    static FRAME void tree##_##level(word turns)    \
    {                                               \
        spin(turns);                                \
        tree##_##next(turns);                       \
    }

#define TREE(tree)                                                  \
    static FRAME void tree##_6(word turns) { spin(4 * turns); }     \
    BRANCH(tree, 5, 6)                                              \
    BRANCH(tree, 4, 5)                                              \
    BRANCH(tree, 3, 4)                                              \
    BRANCH(tree, 2, 3)                                              \
    BRANCH(tree, 1, 2)

TREE(oak)
TREE(elm)

FRAME void trees(struct run *run)
{
    for (int pair = 0; pair < 100; pair++) {
        word turns = 12 + random_below(run, 16);
        oak_1(turns);
        elm_1(turns);
    }
}
