/* ECALLs, OCALLs and exceptions, on the enclave's side. */
#include "runtime.h"

enum { GPRSGX_SIZE = 184, GPRSGX_RIP = 136, UD2_SIZE = 2 };

void switch_to_host(struct host *host);

static FRAME workload *find_workload(const char *name)
{
    workload *portable = find_portable_workload(name);
    if (portable)
        return portable;
    OFFER(ocalls);
    OFFER(exceptions);
    OFFER(page_faults);
    OFFER(heap_walk);
    OFFER(illegal_instructions);
    OFFER(regions);
    OFFER(jit);
    OFFER(plugins);
#ifdef LABELS
    OFFER(labels);
#endif
#ifdef TOUCHES
    OFFER(first_touches);
#endif
#ifdef GARBAGE
    OFFER(looping_stack);
    OFFER(endless_stack);
    OFFER(costly_rules);
    OFFER(wild_stack);
    OFFER(wild_ssa);
#endif
    return 0;
}

FRAME void enclave_main(struct call *call, struct host *host)
{
    struct context context = { call->run, call, host };
    workload *do_round = find_workload(call->workload);
    for (; do_round && call->rounds && !*call->stop; call->rounds--)
        do_round(&context.run);
    call->run = context.run;
    call->request = do_round ? RETURNED : NO_SUCH_WORKLOAD;
}

/* Runs at CSSA 1 after a UD2, and makes the interrupted code go on behind it. */
FRAME void enclave_exception(struct call *call, struct host *host)
{
    const struct thread *thread = thread_of(host);
    word registers = host->tcs + thread->ssa + thread->ssa_frame_size - GPRSGX_SIZE;
    handle_exception(&call->run);
    *(word *)(registers + GPRSGX_RIP) += UD2_SIZE;
}

FRAME word ocall(struct run *run, enum request request, word argument)
{
    struct context *context = (struct context *)run;
    context->call->request = request;
    context->call->argument = argument;
    switch_to_host(context->host);
    return context->call->argument;
}
