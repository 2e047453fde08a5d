/* Usage: app ROUNDS [LIBRARY...]
 * Serves on two threads: by itself, or with each library in turn. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void serve_rounds(unsigned long rounds) __attribute__((weak));

static unsigned long rounds;

/* Waits in OCALLs, under the label that was set last. */
__attribute__((noipa)) static void rest(void)
{
    for (int times = 0; times < 20; times++)
        usleep(2000);
}

static void *run(void *work)
{
    ((void (*)(unsigned long))work)(rounds);
    rest();
    return 0;
}

static void run_on_two_threads(void *work)
{
    pthread_t other;
    if (!work || pthread_create(&other, 0, run, work)) {
        fprintf(stderr, "cannot start: %s\n", dlerror());
        exit(1);
    }
    run(work);
    pthread_join(other, 0);
}

int main(int count, char **arguments)
{
    rounds = atol(arguments[1]);
    if (count == 2)
        run_on_two_threads(serve_rounds);
    for (int next = 2; next < count; next++) {
        void *library = dlopen(arguments[next], RTLD_NOW);
        run_on_two_threads(library ? dlsym(library, "serve_rounds") : 0);
        dlclose(library);
    }
}
