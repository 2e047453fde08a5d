/* Works on a stack of `makecontext`, and returns to `main` after each round. */
#include <time.h>
#include <ucontext.h>

static ucontext_t in_main, in_coroutine;
static char stack[1 << 16];

__attribute__((noinline)) void spin(void) {
    for (volatile int i = 0; i < 1000000; i++) {}
}

void coroutine(void) {
    for (;;) {
        spin();
        swapcontext(&in_coroutine, &in_main);
    }
}

int main(void) {
    getcontext(&in_coroutine);
    in_coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    makecontext(&in_coroutine, coroutine, 0);
    while (clock() < CLOCKS_PER_SEC / 3) swapcontext(&in_main, &in_coroutine);
}
