// An enclave whose calls are known in number, for the Intel SGX SDK and for Open Enclave.
#include "calls_t.h"
#include "inside.h"
#include "work.h"

void ping(void) {}

FRAME static void chatter(int calls) {
    while (calls--) quick();
}

void call_out(int calls) { chatter(calls); }

FRAME static void wait_for_disk(void) {
    for (int call = 0; call < 10; call++) nap(100);
}

void chat_and_wait(void) {
    chatter(10000);
    wait_for_disk();
}

FRAME static void delegate(int steps) { work_outside(steps); }

// A quarter of the work is done inside.
void share_work(int steps) {
    spin(steps);
    delegate(3 * steps);
}

static Mutex mutex = MUTEX_INITIALIZER;

FRAME static void take_turn(void) { lock(&mutex); }

void contend(void) {
    take_turn();
    nap(20);
    unlock(&mutex);
}

FRAME static void ask_host(int steps) { call_back(steps); }

void call_around(int steps) { ask_host(steps); }

void nested(int steps) { delegate(steps); }

FRAME static void ask_cpu(void) {
    unsigned leaf = 0, subleaf = 0;
    __asm__ volatile("cpuid" : "+a"(leaf), "+c"(subleaf) : : "rbx", "rdx");
}

void identify(int times) {
    emulate_cpuid();
    while (times--) {
        ask_cpu();
        chatter(1);
    }
}

void fast_in(void) { fast_out(); }
