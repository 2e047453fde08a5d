/* Frames that a compiler seldom makes. Each passes rdi on to odd_leaf. */
#include "asm.h"

/* Realigns the stack and keeps the old rsp in memory, as hand-written cryptography does. */
begin cfa_by_expression
    .cfi_startproc
    save rbp
    xor %ebp, %ebp
    mov %rsp, %rax
    .cfi_def_cfa_register rax
    sub $200, %rsp
    and $-128, %rsp
    mov %rax, 8(%rsp)
    /* DW_CFA_def_cfa_expression: DW_OP_breg7 (rsp) 8, DW_OP_deref, DW_OP_plus_uconst 16 */
    .cfi_escape 0x0f, 5, 0x77, 8, 0x06, 0x23, 16
    call cfa_in_r12
    mov 8(%rsp), %rsp
    .cfi_def_cfa rsp, 16
    restore rbp
    ret
    .cfi_endproc
end cfa_by_expression

/* Has a frame of varying size, which only r12 can undo. */
begin cfa_in_r12
    .cfi_startproc
    save r12
    mov %rsp, %r12
    .cfi_def_cfa_register r12
    mov %edi, %eax
    and $0x1f0, %eax
    sub %rax, %rsp
    call odd_leaf
    mov %r12, %rsp
    .cfi_def_cfa_register rsp
    restore r12
    ret
    .cfi_endproc
end cfa_in_r12

/* Has a frame pointer, and no entry in .eh_frame. */
begin frame_without_table
    push %rbp
    mov %rsp, %rbp
    sub $64, %rsp
    call odd_leaf
    leave
    ret
end frame_without_table

/* Its unwind table is right, but rbp points between two words. */
begin frame_with_misaligned_pointer
    .cfi_startproc
    save rbp
    lea 3(%rsp), %rbp
    call odd_leaf
    restore rbp
    ret
    .cfi_endproc
end frame_with_misaligned_pointer

/* Its unwind table is right, but rbp points at a frame record that points at itself. */
begin frame_with_circular_pointer
    .cfi_startproc
    save rbp
    push 8(%rsp)
    .cfi_adjust_cfa_offset 8
    lea -8(%rsp), %rax
    push %rax
    .cfi_adjust_cfa_offset 8
    mov %rsp, %rbp
    call odd_leaf
    add $16, %rsp
    .cfi_adjust_cfa_offset -16
    restore rbp
    ret
    .cfi_endproc
end frame_with_circular_pointer
