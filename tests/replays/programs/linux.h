/* What a program with no C library needs of Linux. */
#pragma once

#include "../../enclaves/workload.h"

enum {
    SYS_READ = 0,
    SYS_OPEN = 2,
    SYS_MMAP = 9,
    SYS_MPROTECT = 10,
    SYS_SIGACTION = 13,
    SYS_MADVISE = 28,
    SYS_PAUSE = 34,
    SYS_FORK = 57,
    SYS_EXECVE = 59,
    SYS_WAIT4 = 61,
    SYS_EXIT_GROUP = 231,
};
enum { PROT_READ = 1, PROT_WRITE = 2, PROT_EXEC = 4 };
enum { MAP_SHARED = 1, MAP_PRIVATE = 2, MAP_FIXED = 0x10, MAP_ANONYMOUS = 0x20 };
enum { PAGE = 4096 };

static inline __attribute__((always_inline)) long call_linux(word number, word a, word b, word c, word d, word e)
{
    register word r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}

static inline __attribute__((always_inline)) void exit_with(word status) { call_linux(SYS_EXIT_GROUP, status, 0, 0, 0, 0); }

/* Makes a system call, and ends the process if that fails. */
static inline __attribute__((always_inline)) word must(word number, word a, word b, word c, word d, word e)
{
    long result = call_linux(number, a, b, c, d, e);
    if (result < 0)
        exit_with(-result);
    return result;
}

/* The program defines this, and `_start` calls it. */
void program_main(char **arguments);

__asm__(".text\n"
        ".globl _start\n"
        ".type _start, @function\n"
        "_start:\n"
        "    .cfi_startproc\n"
        "    .cfi_undefined rip\n"
        "    xor %ebp, %ebp\n"
        "    lea 8(%rsp), %rdi\n"
        "    call program_main\n"
        "    ud2\n"
        "    .cfi_endproc\n"
        ".size _start, . - _start\n");
