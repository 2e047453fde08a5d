// An ordinary threaded, forking program for Gramine. Each task is the function of its name.
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))

static long rounds;

FRAME static void spin(long steps) {
    for (volatile long step = 0; step < steps; step++) {}
}

FRAME static void *compute(void *unused) {
    spin(rounds * 100000);
    return unused;
}

// The LibOS passes this call on to the PAL, which answers it without the host.
FRAME static void *draw_random(void *unused) {
    char bytes[4096];
    for (long call = 0; call < rounds * 100; call++)
        if (getrandom(bytes, sizeof bytes, 0) < 0) abort();
    return unused;
}

// The LibOS answers at once, so much of the time goes to the switch of stacks.
FRAME static void *switch_stacks(void *unused) {
    for (long call = 0; call < rounds * 2000; call++) getppid();
    return unused;
}

// Each call is an OCALL.
FRAME static void *call_host(void *unused) {
    for (long call = 0; call < rounds * 200; call++) sched_yield();
    return unused;
}

FRAME static void in_child(void) {
    compute(NULL);
    draw_random(NULL);
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    rounds = atol(argv[1]);
    puts("ready");
    fflush(stdout);
    getchar();

    void *(*tasks[])(void *) = {compute, draw_random, switch_stacks, call_host};
    enum { TASKS = sizeof tasks / sizeof *tasks };
    pthread_t threads[TASKS];
    for (int task = 0; task < TASKS; task++)
        if (pthread_create(&threads[task], NULL, tasks[task], NULL)) abort();
    for (int task = 0; task < TASKS; task++) pthread_join(threads[task], NULL);

    pid_t child = fork();
    if (child == 0) {
        in_child();
        return 0;
    }
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0 || status != 0) abort();
    puts("done");
}
