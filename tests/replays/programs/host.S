/* The parts of host.c that C cannot say. */
#include "../../enclaves/asm.h"

#define SYS_SIGRETURN 15
#define SYS_CLONE 56
/* CLONE_VM, CLONE_FS, CLONE_FILES, CLONE_SIGHAND and CLONE_THREAD. */
#define NEW_THREAD 0x10f00

/* word enter_enclave(struct call *call, word reason, word tcs, word leaf). Its ENCLU is its own AEP. */
begin enter_enclave
    .cfi_startproc
    save rbp
    mov %rsp, %rbp
    save rbx
    save r12
    save r13
    save r14
    save r15
    mov %rdx, %rbx
    mov %ecx, %eax
    lea 1f(%rip), %rcx
1:  enclu
    xor %eax, %eax
    jmp 2f
    .globl after_exception
    .hidden after_exception
after_exception:
    mov $1, %eax
2:  restore r15
    restore r14
    restore r13
    restore r12
    restore rbx
    restore rbp
    ret
    .cfi_endproc
end enter_enclave

begin return_from_signal
    mov $SYS_SIGRETURN, %eax
    syscall
end return_from_signal

/* void start_thread(word stack_top, word tcs): calls host_thread(tcs) on a new thread. */
begin start_thread
    .cfi_startproc
    .cfi_undefined rip
    mov %rsi, %r9
    mov %rdi, %rsi
    mov $NEW_THREAD, %edi
    mov $SYS_CLONE, %eax
    syscall
    test %eax, %eax
    jz 1f
    ret
1:  xor %ebp, %ebp
    mov %r9, %rdi
    call host_thread
    ud2
    .cfi_endproc
end start_thread
