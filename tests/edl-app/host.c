// Usage: host debug|production|simulation WORKLOAD NUMBER [WORKLOAD NUMBER]...
//
// Prints "ready" once the enclave is loaded, and starts at a line or the end of its input.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "calls_u.h"
#include "outside.h"
#include "work.h"

static Enclave enclave;

static void check(int status) {
    if (status == 0) return;
    fprintf(stderr, "error %#x\n", status);
    exit(1);
}

void quick(void) {}

void fast_out(void) {}

void nap(int milliseconds) { usleep(1000 * milliseconds); }

void work_outside(int steps) { spin(steps); }

FRAME static void work_afterwards(int steps) { spin(steps); }

// Open Enclave refuses the ECALL, but only once it has entered.
void call_back(int steps) {
    nested(enclave, steps);
    work_afterwards(steps);
}

// A fifth of its calls are pings.
FRAME static void *make_calls(void *calls) {
    for (long call = 0; call < (long)calls / 5; call++) check(ping(enclave));
    check(call_out(enclave, (long)calls / 5 * 4));
    return NULL;
}

FRAME static void *take_turns(void *turns) {
    for (long turn = 0; turn < (long)turns; turn++) check(contend(enclave));
    return NULL;
}

static void on_threads(int count, void *(*work)(void *), long number) {
    pthread_t threads[8];
    for (int at = 0; at < count; at++) check(pthread_create(&threads[at], NULL, work, (void *)number));
    for (int at = 0; at < count; at++) check(pthread_join(threads[at], NULL));
}

FRAME static void run(const char *workload, int number) {
    if (!strcmp(workload, "calls")) on_threads(4, make_calls, number / 4);
    else if (!strcmp(workload, "lock")) on_threads(8, take_turns, number);
    else if (!strcmp(workload, "waits")) while (number--) check(chat_and_wait(enclave));
    else if (!strcmp(workload, "work")) while (number--) check(share_work(enclave, 1000000));
    else if (!strcmp(workload, "nested")) while (number--) check(call_around(enclave, 1000000));
    else if (!strcmp(workload, "cpuid")) check(identify(enclave, number));
    else if (!strcmp(workload, "switchless")) while (number--) check(fast_in(enclave));
    else check(-1);
}

int main(int count, char **arguments) {
    if (count < 4) check(-1);
    check(load(arguments[1], !strcmp(arguments[2], "switchless"), &enclave));
    puts("ready");
    fflush(stdout);
    getchar();
    for (int at = 2; at + 1 < count; at += 2) run(arguments[at], atoi(arguments[at + 1]));
    check(unload(enclave));
}
