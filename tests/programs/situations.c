/* An ordinary program in the situations that profilers get wrong. */
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "../enclaves/workload.h"

static FRAME void handler_leaf(void) { spin(3000000); }

static FRAME void on_signal(int number)
{
    (void)number;
    handler_leaf();
}

/* Works in a signal's handler, on another stack. */
static FRAME void signal_self(void)
{
    static char stack[1 << 16];
    sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof stack }, NULL);
    sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = on_signal, .sa_flags = SA_ONSTACK }, NULL);
    raise(SIGUSR1);
}

/* Works in the vDSO. */
static FRAME void read_time(void)
{
    for (int turn = 0; turn < 100000; turn++)
        time(NULL);
}

static void *do_nothing(void *result) { return result; }

/* Works in the kernel, in a system call that has no unwind rules. */
static FRAME void start_thread_and_wait(void)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, do_nothing, NULL) || pthread_join(thread, NULL))
        errx(1, "cannot run a thread");
}

/* Opens all the libraries, works in each, and closes them, so that the next take their addresses. */
static FRAME void use_libraries(word turns, int count, char **paths)
{
    void *libraries[count];
    for (int index = 0; index < count; index++)
        if (!(libraries[index] = dlopen(paths[index], RTLD_NOW)))
            errx(1, "%s", dlerror());
    for (int index = 0; index < count; index++)
        ((void (*)(word))dlsym(libraries[index], "plugin_entry"))(turns);
    for (int index = 0; index < count; index++)
        dlclose(libraries[index]);
}

static FRAME void use_first(word turns, char **path) { use_libraries(turns, 1, path); }
static FRAME void use_second(word turns, char **path) { use_libraries(turns, 1, path); }

int main(int argc, char **argv)
{
    if (argc < 3) {
        fprintf(stderr, "usage: %s signal|vdso|threads|swap|libraries CPU_SECONDS [LIBRARY...]\n", argv[0]);
        return 2;
    }
    while (clock() < atof(argv[2]) * CLOCKS_PER_SEC) {
        if (same_text(argv[1], "signal")) {
            signal_self();
        } else if (same_text(argv[1], "vdso")) {
            read_time();
        } else if (same_text(argv[1], "threads")) {
            start_thread_and_wait();
        } else if (same_text(argv[1], "swap") && argc == 5) {
            use_first(1000000000, argv + 3);
            use_second(1000000000, argv + 4);
        } else if (same_text(argv[1], "libraries") && argc > 3) {
            use_libraries(10000000, argc - 3, argv + 3);
        } else {
            return 2;
        }
    }
    return 0;
}
