/* The workloads that leave the enclave in each way that the hardware forces. */
#include "runtime.h"

enum { PAGE = 4096, EACCEPT = 5 };

static FRAME void ask_cpu(void)
{
    word leaf = 0;
    __asm__ volatile("cpuid" : "+a"(leaf) : : "rbx", "rcx", "rdx", "memory");
}

static FRAME void call_kernel(void)
{
    word getpid = 39;
    __asm__ volatile("syscall" : "+a"(getpid) : : "rcx", "r11", "memory");
}

/* Both instructions are as long as the UD2 that the handler steps over. */
FRAME void illegal_instructions(struct run *run)
{
    (void)run;
    ask_cpu();
    ask_cpu();
    call_kernel();
}

static FRAME void touch_stack(void)
{
    volatile char large[40 * PAGE];
    for (word at = sizeof large; at > 0; at -= PAGE)
        large[at - 1] = 1;
}

static FRAME void touch_image(void)
{
    static volatile char large[20 * PAGE];
    for (word at = 0; at < sizeof large; at += PAGE)
        large[at] = 1;
}

static FRAME void accept_page(word page)
{
    /* A regular page that is pending, readable and writable. */
    _Alignas(64) word secinfo[8] = { 0x20b };
    word status = EACCEPT;
    __asm__ volatile("enclu" : "+a"(status) : "b"(secinfo), "c"(page) : "memory", "cc");
}

/* Touches 40 pages of stack and 20 of its image, and accepts as many below that as the parameter
 * says. Those need --image-gap-pages and --map-gap. */
FRAME void regions(struct run *run)
{
    extern const char __ehdr_start[] __attribute__((visibility("hidden")));
    touch_stack();
    touch_image();
    for (word page = 1; page <= run->parameter; page++)
        accept_page((word)__ehdr_start - page * PAGE);
}
