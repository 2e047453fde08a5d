/* Spends half a second in the C library: in the main thread, in another, and in a signal's handler. */
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define FRAME __attribute__((noinline))

static volatile double sink;

FRAME int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

FRAME void sorting(void) {
    int numbers[500];
    for (int i = 0; i < 500; i++) numbers[i] = i * 7919 % 501;
    qsort(numbers, 500, sizeof *numbers, compare);
    sink = numbers[3];
}

FRAME void printing(void) {
    char text[200];
    for (int i = 0; i < 200; i++) {
        snprintf(text, sizeof text, "%d %s %f %x", i, "abc", i * 1.5, i);
        sink = strtod(text, NULL) + strlen(text);
    }
}

FRAME void allocating(void) {
    void *volatile blocks[100];
    for (int i = 0; i < 100; i++) memset(blocks[i] = malloc(i * 37 + 1), 1, i * 37);
    for (int i = 0; i < 100; i++) free(realloc(blocks[i], i * 50 + 1));
}

FRAME void handler(int signal) {
    for (int i = 0; i < 2000; i++) sink = pow(i, 1.3) + sin(i) + log(i + signal);
}

FRAME void *work(void *unused) {
    while (clock() < CLOCKS_PER_SEC / 2) {
        sorting();
        printing();
        allocating();
        raise(SIGUSR1);
    }
    return unused;
}

int main(void) {
    pthread_t thread;
    signal(SIGUSR1, handler);
    pthread_create(&thread, NULL, work, NULL);
    work(NULL);
    return pthread_join(thread, NULL);
}
