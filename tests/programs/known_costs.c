/* Each argument NAME=COUNT gives one function a known amount of work, for comparisons of two runs. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../enclaves/workload.h"

enum { PAGE = 4096, ROUNDS = 200, WALKS = 3 };

/* Each turn takes two instructions. */
static FRAME void steady(word turns) { spin(turns); }
static FRAME void varied(word turns) { spin(turns); }
static FRAME void extra(word turns) { spin(turns); }

/* Under Gramine, each call is an OCALL. */
static FRAME void call_host(word calls)
{
    while (calls--)
        sched_yield();
}

/* A library OS answers these itself. */
static FRAME void ask_parent(word calls)
{
    while (calls--)
        getppid();
}

static FRAME void walk_pages(word pages)
{
    volatile char *start = malloc(pages * PAGE);
    if (!start)
        abort();
    for (word step = 0; step < WALKS * pages; step++)
        start[step % pages * PAGE] = 1;
}

static word count_of(const char *name, char **arguments)
{
    size_t length = strlen(name);
    for (; *arguments; arguments++)
        if (!strncmp(*arguments, name, length) && (*arguments)[length] == '=')
            return strtod(*arguments + length + 1, NULL);
    return 0;
}

int main(int argc, char **argv)
{
    (void)argc;
    void (*tasks[])(word) = { steady, varied, extra, call_host, ask_parent };
    const char *names[] = { "steady", "varied", "extra", "call_host", "ask_parent" };
    enum { TASKS = sizeof tasks / sizeof *tasks };
    word left[TASKS];
    for (int task = 0; task < TASKS; task++)
        left[task] = count_of(names[task], argv);

    struct run run = { 0, 1 };
    for (int round = ROUNDS; round > 0; round--)
        for (int task = 0; task < TASKS; task++) {
            word mean = left[task] / round;
            word now = round > 2 && mean ? mean / 2 + random_below(&run, mean) : mean;
            left[task] -= now;
            if (now)
                tasks[task](now);
        }
    walk_pages(count_of("walk_pages", argv));
    puts("done");
}
