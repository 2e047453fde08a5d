// Usage: host MODE HEAP_KIB STACK_KIB THREADS FOLDER...
//
// Loads the enclave of each folder, prints "ready", and waits for a line. Then the first enclave uses
// those amounts, and ends at the next line or the end of the input. The second uses twice the heap, and
// so on. The main thread uses the heap, and another the stack.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "calls_u.h"
#include "outside.h"

enum { MOST = 8 };
static Enclave enclaves[MOST];
static int current, threads;

void doze(void) { usleep(1000); }

static void *helper(void *stack_bytes) {
    if (use(enclaves[current], 0, (size_t)stack_bytes, threads)) abort();
    return NULL;
}

int main(int count, char **arguments) {
    if (count < 6 || count > 5 + MOST) return 2;
    size_t heap_bytes = atol(arguments[2]) << 10, stack_bytes = atol(arguments[3]) << 10;
    threads = atoi(arguments[4]);
    for (int at = 5; at < count; at++)
        if (chdir(arguments[at]) || load(arguments[1], 0, &enclaves[at - 5])) return 1;
    puts("ready");
    fflush(stdout);
    getchar();
    for (current = 0; current < count - 5; current++) {
        pthread_t helpers[threads];
        for (int at = 1; at < threads; at++)
            pthread_create(&helpers[at], NULL, helper, (void *)(at == 1 ? stack_bytes : 0));
        if (use(enclaves[current], heap_bytes * (current + 1), 0, threads)) abort();
        for (int at = 1; at < threads; at++) pthread_join(helpers[at], NULL);
        puts("done");
        fflush(stdout);
        getchar();
        if (unload(enclaves[current])) abort();
    }
}
