/* The host of a test enclave that another process has built. It needs no C library.
 *
 *     host WORKLOAD PARAMETER IMAGE [map START END PROTECTION | plugin FILE | thread TCS]...
 *
 * Standard input is the enclave's descriptor. IMAGE is only there for a profiler to find. It runs
 * until it is killed. */
#include "linux.h"

#include "../../enclaves/runtime.h"

enum { EENTER = 2, ERESUME = 3 };
enum { SIGILL = 4, SA_SIGINFO = 4, SA_RESTORER = 0x04000000, CONTEXT_RIP = 21, MADV_NOHUGEPAGE = 15 };
enum { PLUGINS = 2, PLUGIN_BYTES = 4 * PAGE, STACK_BYTES = 4 * PAGE };

/* These are in host.S. `enter_enclave` returns whether the enclave has raised an exception. */
word enter_enclave(struct call *call, word reason, word tcs, word leaf);
void after_exception(void);
void return_from_signal(void);
void start_thread(word stack_top, word tcs);

static const char *workload_name;
static word parameter;
static word plugins[PLUGINS][PLUGIN_BYTES / sizeof(word)];

static FRAME void host_ocall_work(word turns) { spin(turns); }

/* Replaces the pages that it gave out last. */
static FRAME word fresh_pages(word count)
{
    static word start;
    word flags = MAP_PRIVATE | MAP_ANONYMOUS | (start ? MAP_FIXED : 0);
    start = must(SYS_MMAP, start, count * PAGE, PROT_READ | PROT_WRITE, flags, -1);
    call_linux(SYS_MADVISE, start, count * PAGE, MADV_NOHUGEPAGE, 0, 0);
    return start;
}

static FRAME void host_ecall(struct call *call, word tcs)
{
    word leaf = EENTER, reason = ENTER_ECALL, plugins_given = 0;
    for (;;) {
        if (enter_enclave(call, reason, tcs, leaf)) {
            if (enter_enclave(call, ENTER_ECALL, tcs, EENTER))
                return;
            leaf = ERESUME;
            continue;
        }
        if (call->request == OCALL_WORK)
            host_ocall_work(call->argument);
        else if (call->request == OCALL_FRESH_PAGES)
            call->argument = fresh_pages(call->argument);
        else if (call->request == OCALL_NEXT_PLUGIN && call->argument <= PLUGIN_BYTES)
            call->argument = (word)plugins[plugins_given++ % PLUGINS];
        else
            return;
        leaf = EENTER;
        reason = ENTER_AFTER_OCALL;
    }
}

FRAME void host_thread(word tcs)
{
    static const _Bool stop;
    struct call call = { workload_name, &stop, -1, { parameter, 1 }, RETURNED, 0 };
    host_ecall(&call, tcs);
    exit_with(1);
}

static void on_illegal_instruction(int signal, void *information, word *context)
{
    (void)signal, (void)information;
    context[CONTEXT_RIP] = (word)after_exception;
}

static word number(const char *digits)
{
    word value = 0;
    for (; *digits; digits++)
        value = 10 * value + *digits - '0';
    return value;
}

FRAME void program_main(char **arguments)
{
    word action[] = { (word)on_illegal_instruction, SA_SIGINFO | SA_RESTORER, (word)return_from_signal, 0 };
    must(SYS_SIGACTION, SIGILL, (word)action, 0, sizeof(word), 0);
    workload_name = arguments[1];
    parameter = number(arguments[2]);
    word plugins_read = 0;
    for (char **next = arguments + 4; *next; next += 2) {
        if (same_text(*next, "map")) {
            word start = number(next[1]);
            must(SYS_MMAP, start, number(next[2]) - start, number(next[3]), MAP_SHARED | MAP_FIXED, 0);
            next += 2;
        } else if (same_text(*next, "plugin")) {
            word file = must(SYS_OPEN, (word)next[1], 0, 0, 0, 0);
            must(SYS_READ, file, (word)plugins[plugins_read++ % PLUGINS], PLUGIN_BYTES, 0, 0);
        } else {
            word stack = must(SYS_MMAP, 0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
            start_thread(stack + STACK_BYTES, number(next[1]));
        }
    }
    for (;;)
        call_linux(SYS_PAUSE, 0, 0, 0, 0, 0);
}
