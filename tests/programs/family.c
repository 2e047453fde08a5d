/* Works in a named thread and in a child that runs no new program, for a known time in each. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifndef WORK
#define WORK work
#endif

static volatile unsigned long sink;

__attribute__((noinline)) static void WORK(long milliseconds)
{
    struct timespec used;
    do {
        for (int round = 0; round < 200000; round++)
            sink += round;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    } while (used.tv_sec * 1000 + used.tv_nsec / 1000000 < milliseconds);
}

__attribute__((noinline)) static void *in_thread(void *unused)
{
    pthread_setname_np(pthread_self(), "helper");
    WORK(100);
    return unused;
}

__attribute__((noinline)) static void in_child(void)
{
    WORK(100);
    _exit(0);
}

int main(void)
{
    pthread_t thread;
    if (fork() == 0)
        in_child();
    pthread_create(&thread, NULL, in_thread, NULL);
    pthread_join(thread, NULL);
    return wait(NULL) < 0;
}
