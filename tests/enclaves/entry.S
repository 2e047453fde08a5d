/* The way into and out of a test enclave. It trusts its host, which a real enclave must not. */
#include "asm.h"
#include "runtime.h"

#define EEXIT 4

/* Offsets in `struct host`. */
#define HOST_TCS 0
#define HOST_RETURN_ADDRESS 8
#define HOST_RSP 16
#define HOST_RBP 24
#define HOST_SIZE 32

/* EENTER comes here with rax = CSSA, rbx = TCS, rcx = the way back, and the host's stack. */
begin enclave_entry
    .cfi_startproc
    .cfi_undefined rip
    mov %rsp, %rdx
    test %eax, %eax
    jnz .Lexception
    cmp $ENTER_AFTER_OCALL, %esi
    je .Lafter_ocall
    mov %rbx, %rsp
    lea enclave_main(%rip), %rax
    jmp .Lcall
.Lexception:
    mov THREAD_FROM_TCS + THREAD_HANDLER_STACK(%rbx), %rax
    lea (%rbx, %rax), %rsp
    lea enclave_exception(%rip), %rax
.Lcall:
    push %rbp
    push %rdx
    push %rcx
    push %rbx
    mov %rsp, %rsi
    xor %ebp, %ebp
    call *%rax
    mov %rsp, %rsi
.Lleave:
    mov HOST_RETURN_ADDRESS(%rsi), %rbx
    mov HOST_RBP(%rsi), %rbp
    mov HOST_RSP(%rsi), %rsp
    mov $EEXIT, %eax
    enclu
.Lafter_ocall:
    /* The host may have come back by another path, so the ECALL's record of it is renewed. */
    mov %rbp, HOST_RBP - HOST_SIZE(%rbx)
    mov %rdx, HOST_RSP - HOST_SIZE(%rbx)
    mov %rcx, HOST_RETURN_ADDRESS - HOST_SIZE(%rbx)
    mov THREAD_FROM_TCS + THREAD_OCALL_RSP(%rbx), %rsp
    jmp .Lresume
    .cfi_endproc
end enclave_entry

/* void switch_to_host(struct host *): returns when the host enters with ENTER_AFTER_OCALL. */
begin switch_to_host
    .cfi_startproc
    save rbp
    save rbx
    save r12
    save r13
    save r14
    save r15
    mov HOST_TCS(%rdi), %rax
    mov %rsp, THREAD_FROM_TCS + THREAD_OCALL_RSP(%rax)
    mov %rdi, %rsi
    jmp .Lleave
.Lresume:
    restore r15
    restore r14
    restore r13
    restore r12
    restore rbx
    restore rbp
    ret
    .cfi_endproc
end switch_to_host
