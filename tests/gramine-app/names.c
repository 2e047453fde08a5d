// Starts a thread and a child, which then runs a copy of this program called `second`.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))

static void spin(void) {
    for (volatile long step = 0; step < 20000000; step++) {}
}

FRAME static void *in_thread(void *unused) {
    printf("naming %s\n", strerrorname_np(pthread_setname_np(pthread_self(), "worker")));
    fflush(stdout);
    spin();
    return unused;
}

FRAME static void before_exec(void) { spin(); }

FRAME static void after_exec(void) {
    spin();
    puts("ready");
    fflush(stdout);
    getchar();
}

int main(int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], "again")) return after_exec(), 0;
    pthread_t thread;
    if (pthread_create(&thread, NULL, in_thread, NULL) || pthread_join(thread, NULL)) abort();
    pid_t child = fork();
    if (child == 0) {
        before_exec();
        execl("/second", "unrelated", "again", NULL);
        abort();
    }
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0 || status != 0) abort();
}
