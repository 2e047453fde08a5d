/* An ordinary program that waits. It begins on a line of input. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "../enclaves/workload.h"

enum { MANY = 40 };

static int pipe_ends[2];

static FRAME void nap(long millis) { nanosleep(&(struct timespec){ 0, millis * 1000000 }, NULL); }

static void *write_later(void *unused)
{
    nap(300);
    return write(pipe_ends[1], "", 1) == 1 ? unused : NULL;
}

/* Only the pipe becomes ready, and the descriptors are closed at once. */
static FRAME void poll_many(void)
{
    int sockets[2];
    pthread_t writer;
    if (pipe(pipe_ends) || socketpair(AF_UNIX, SOCK_STREAM, 0, sockets))
        return;
    struct pollfd all[MANY] = {
        { open("/proc/self/exe", O_RDONLY), POLLPRI, 0 },
        { pipe_ends[0], POLLIN, 0 },
    };
    for (int index = 2; index < MANY; index++)
        all[index] = (struct pollfd){ sockets[0], POLLIN | POLLRDHUP, 0 };
    pthread_create(&writer, NULL, write_later, NULL);
    poll(all, MANY, 60000);
    for (int index = 0; index < 3; index++)
        close(all[index].fd);
    pthread_join(writer, NULL);
}

static FRAME void poll_nothing(void) { ppoll(NULL, 0, &(struct timespec){ 0, 70000000 }, NULL); }

static FRAME void *compete(void *unused)
{
    spin(100000000);
    return unused;
}

int main(void)
{
    puts("ready");
    fflush(stdout);
    getchar();
    for (int turn = 0; turn < 10; turn++)
        nap(20);
    poll_many();
    poll_nothing();
    pthread_t rival;
    pthread_create(&rival, NULL, compete, NULL);
    compete(NULL);
    return pthread_join(rival, NULL);
}
