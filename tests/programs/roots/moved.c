/* Copies some pages of its code to other memory, and runs them there.
 * Usage: moved in-place|elsewhere|changed anonymous|memfd */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MOVED __attribute__((noinline, section("moved")))

MOVED __attribute__((aligned(4096))) void inner(void) {
    for (volatile int i = 0; i < 1000000; i++) {}
}

MOVED void outer(void) { inner(); }

MOVED __attribute__((aligned(8192))) void end_of_moved(void) {}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    char *code = (char *)inner;
    size_t len = (char *)end_of_moved - code;
    char *saved = memcpy(malloc(len), code, len);
    /* Another function of the same shape: it counts to another number. */
    if (!strcmp(arguments[1], "changed")) ++*(char *)memmem(saved, len, "\x3f\x42\x0f", 3);

    int fixed = strcmp(arguments[1], "in-place") ? 0 : MAP_FIXED;
    char *copy = fixed ? code : NULL;
    if (!strcmp(arguments[2], "memfd")) {
        int file = memfd_create("code", 0);
        if (write(file, saved, len) != (ssize_t)len) return 1;
        copy = mmap(copy, len, PROT_READ | PROT_EXEC, MAP_PRIVATE | fixed, file, 0);
    } else {
        copy = mmap(copy, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | fixed, -1, 0);
        mprotect(memcpy(copy, saved, len), len, PROT_READ | PROT_EXEC);
    }
    void (*moved_outer)(void) = (void (*)(void))(copy + ((char *)outer - code));
    while (clock() < CLOCKS_PER_SEC / 2) moved_outer();
}
