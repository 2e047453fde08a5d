/* Puts each hand-written frame of odd_frames.S between an ordinary caller and an ordinary leaf. */
#include "workload.h"

void cfa_by_expression(word turns);
void frame_without_table(word turns);
void frame_with_misaligned_pointer(word turns);
void frame_with_circular_pointer(word turns);

FRAME void odd_leaf(word turns)
{
    /* The caller's CFA is in r12, so an unwinder has to recover r12 from this frame. */
    __asm__ volatile("xor %%r12d, %%r12d" : : : "r12", "cc");
    spin(turns);
}

static inline word some_turns(struct run *run) { return 100000 + random_below(run, 100000); }

FRAME void odd_frames(struct run *run) { cfa_by_expression(some_turns(run)); }
FRAME void missing_table(struct run *run) { frame_without_table(some_turns(run)); }
FRAME void misaligned_pointer(struct run *run) { frame_with_misaligned_pointer(some_turns(run)); }
FRAME void circular_pointer(struct run *run) { frame_with_circular_pointer(some_turns(run)); }
