/* Spends its time in three kinds of code that can lack names: a static function of a library, a
 * function of the program, and generated code. With -DLIBRARY it is the library. */

#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define ROUNDS 1000000

static __attribute__((noinline)) long count(long rounds) {
    __asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds));
    return rounds;
}

#ifdef LIBRARY

long exported(long rounds) { return count(rounds) + 1; }

#else

long exported(long rounds);

/* push %rbp; mov %rsp,%rbp; 1: dec %rdi; jnz 1b; pop %rbp; ret */
static const unsigned char CODE[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3};

__attribute__((noinline)) long run_generated(long (*code)(long), long rounds) {
    return code(rounds) + 1;
}

int main(void) {
    void *code = mmap(NULL, sizeof CODE, PROT_READ | PROT_WRITE | PROT_EXEC,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (code == MAP_FAILED) return 1;
    memcpy(code, CODE, sizeof CODE);
    while (clock() < CLOCKS_PER_SEC / 2) {
        exported(ROUNDS);
        count(ROUNDS);
        run_generated((long (*)(long))code, ROUNDS);
    }
    return 0;
}

#endif
