/* Spends its time in an inlined function, below frames that only unwind rules get through. */
#include <time.h>

#define FRAME static __attribute__((noinline, used))

struct turns {
    unsigned long left;
};

static inline __attribute__((always_inline)) void stir(struct turns turns) {
    __asm__ volatile("1: dec %0; jnz 1b" : "+r"(turns.left));
}

FRAME void leaf(volatile char *byte) {
    stir((struct turns){300000});
    *byte = 1;
}

FRAME void middle(int len) {
    _Alignas(64) char aligned[128];
    char variable[len];
    leaf(aligned);
    leaf(variable);
}
