// An ordinary program. It prints "ready", and obeys each line of its input:
//   heap KIB, stack KIB   use so much
//   threads COUNT         run so many threads at once, beside the main one
//   deep KIB              start a thread that uses so much stack, and stays
//   fork KIB              have a child use so much heap
//   exit KIB              use so much heap, and end at once

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "amounts.h"

static void doze(void) { usleep(1000); }

static void *wait_for_others(void *threads) {
    meet((size_t)threads, doze);
    return NULL;
}

static void *stay_deep(void *bytes) {
    use_stack((size_t)bytes);
    meet(2, doze);
    for (;;) sleep(1000);
}

static void run_threads(size_t count) {
    pthread_t threads[count];
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    for (size_t at = 0; at < count; at++)
        if (pthread_create(&threads[at], &small, wait_for_others, (void *)count)) abort();
    for (size_t at = 0; at < count; at++) pthread_join(threads[at], NULL);
}

int main(void) {
    char order[16];
    size_t amount;
    pthread_t thread;
    while (puts("ready"), fflush(stdout), scanf("%15s %zu", order, &amount) == 2) {
        if (!strcmp(order, "stack")) {
            use_stack(amount << 10);
        } else if (!strcmp(order, "threads")) {
            run_threads(amount);
        } else if (!strcmp(order, "deep")) {
            if (pthread_create(&thread, NULL, stay_deep, (void *)(amount << 10))) abort();
            meet(2, doze);
        } else if (!strcmp(order, "fork") && fork()) {
            wait(NULL);
        } else {
            use_heap(amount << 10);
            if (strcmp(order, "heap")) _exit(0);
        }
    }
}
