// Keeps a function and its name.
#define FRAME __attribute__((noipa))

// The same instructions on both sides, whatever their flags.
FRAME static void spin(int steps) {
    __asm__ volatile("1: imul %%eax, %%eax; dec %0; jnz 1b" : "+r"(steps) : : "rax");
}
