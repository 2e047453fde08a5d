/* The test enclaves' runtime, and its contract with the loader in tests/enclave-host. */
#pragma once

/* In rsi at EENTER. rdi points to a `struct call`. */
#define ENTER_ECALL 0
#define ENTER_AFTER_OCALL 1

/* A thread's stack ends at its TCS, and its `struct thread` is in the page after the TCS. */
#define THREAD_FROM_TCS 4096
#define THREAD_HANDLER_STACK 0
#define THREAD_OCALL_RSP 40

#ifndef __ASSEMBLER__
#include "workload.h"

/* The loader fills in the first five fields; places in them count from the TCS. */
struct thread {
    long handler_stack;
    long ssa;
    word ssa_frame_size;
    long heap;
    word heap_size;
    word ocall_rsp;
};
_Static_assert(__builtin_offsetof(struct thread, ocall_rsp) == THREAD_OCALL_RSP, "see entry.S");

enum request { RETURNED, NO_SUCH_WORKLOAD, OCALL_WORK, OCALL_FRESH_PAGES, OCALL_NEXT_PLUGIN };

/* One thread's calls, in host memory. `Call` in the loader has the same fields. */
struct call {
    const char *workload;
    const volatile _Bool *stop;
    word rounds; /* left to do in this ECALL */
    struct run run;
    word request;  /* why the enclave left */
    word argument; /* of an OCALL, and then its result */
};

/* Where the host is, as entry.S pushed it on the latest entry. */
struct host {
    word tcs, return_address, rsp, rbp;
};

/* What a workload that needs the runtime is given: `run` is the first field. */
struct context {
    struct run run;
    struct call *call;
    struct host *host;
};

static inline struct thread *thread_of(const struct host *host)
{
    return (struct thread *)(host->tcs + THREAD_FROM_TCS);
}

word ocall(struct run *run, enum request request, word argument);
void handle_exception(struct run *run);
#endif
