// An ordinary program whose tasks make Gramine leave the enclave. Each argument names a task.
#include <cpuid.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))

// The manifest allows this file, so each access to it is one OCALL.
static int scratch;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t writers;

static void on_threads(int count, void *(*work)(void *)) {
    pthread_t threads[count];
    for (int thread = 0; thread < count; thread++)
        if (pthread_create(&threads[thread], NULL, work, NULL)) abort();
    for (int thread = 0; thread < count; thread++) pthread_join(threads[thread], NULL);
}

FRAME static void *write_bytes(void *unused) {
    for (int call = 0; call < 1000; call++)
        if (pwrite(scratch, "x", 1, 0) != 1) abort();
    return unused;
}

// No thread starts or ends while another writes. Either maps or unmaps a stack on the host, and
// nothing of a process can be read while one of its threads waits for the CPU inside such a call.
static void *write_together(void *unused) {
    pthread_barrier_wait(&writers);
    write_bytes(NULL);
    pthread_barrier_wait(&writers);
    return unused;
}

FRAME static void count(void) {
    pthread_barrier_init(&writers, NULL, 4);
    on_threads(4, write_together);
    pthread_barrier_destroy(&writers);
}

// The host's kernel spends its time on the copy.
FRAME static void write_blocks(void) {
    static char block[256 << 10];
    for (int call = 0; call < 1000; call++)
        if (pwrite(scratch, block, sizeof block, 0) < 0) abort();
}

// The arguments of each write move the host's stack by another amount.
FRAME static void write_and_nap(void) {
    static char bytes[256];
    for (size_t size = 8; size <= sizeof bytes; size += 8)
        if (pwrite(scratch, bytes, size, 0) < 0 || usleep(10000)) abort();
}

FRAME static void in_child(void) { write_bytes(NULL); }

FRAME static void branch(void) {
    pid_t child = fork();
    if (child == 0) {
        in_child();
        exit(0);
    }
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0 || status != 0) abort();
}

FRAME static void take_lock(void) { pthread_mutex_lock(&mutex); }

FRAME static void hold_lock(void) { usleep(10000); }

FRAME static void *share_lock(void *unused) {
    for (int turn = 0; turn < 5; turn++) {
        take_lock();
        hold_lock();
        pthread_mutex_unlock(&mutex);
    }
    return unused;
}

FRAME static void contend(void) { on_threads(8, share_lock); }

// The sockets have no address, so nothing ever arrives.
FRAME static void watch(void) {
    struct pollfd sockets[3];
    for (int it = 0; it < 3; it++)
        sockets[it] = (struct pollfd){socket(AF_INET, SOCK_DGRAM, 0), POLLIN, 0};
    if (poll(sockets, 3, 2000) != 0) abort();
}

// An enclave may not run these instructions, and Gramine emulates them.
FRAME static void ask_cpuid(void) {
    unsigned a, b, c, d;
    for (int round = 0; round < 300; round++) __cpuid(0, a, b, c, d);
}

FRAME static void ask_kernel(void) {
    for (int round = 0; round < 300; round++) {
        long number = SYS_getppid;
        __asm__ volatile("syscall" : "+a"(number) : : "rcx", "r11", "memory");
    }
}

#define TASK(name) {#name, name}

static const struct {
    const char *name;
    void (*run)(void);
} tasks[] = {
    TASK(count), TASK(write_blocks), TASK(write_and_nap), TASK(branch),
    TASK(contend), TASK(watch), TASK(ask_cpuid), TASK(ask_kernel),
};

int main(int argc, char **argv) {
    scratch = open("/scratch", O_RDWR);
    if (scratch < 0) abort();
    for (int argument = 1; argument < argc; argument++) {
        size_t task = 0;
        while (strcmp(tasks[task].name, argv[argument]))
            if (++task == sizeof tasks / sizeof *tasks) return 2;
        tasks[task].run();
    }
    puts("done");
}
