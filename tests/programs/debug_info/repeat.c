/* A second unit, so that the one that matters is not at the start of any section. */
#include <time.h>

int repeat(void (*work)(int), int len) {
    for (clock_t start = clock(); clock() - start < CLOCKS_PER_SEC / 16;)
        work(len);
    return 0;
}
