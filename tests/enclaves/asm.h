/* Macros for the assembly files. */

.macro begin name
    .text
    .globl \name
    .type \name, @function
\name:
.endm

.macro end name
    .size \name, . - \name
.endm

/* Push and pop a register while the CFA counts from rsp. */
.macro save register
    push %\register
    .cfi_adjust_cfa_offset 8
    .cfi_rel_offset \register, 0
.endm

.macro restore register
    pop %\register
    .cfi_adjust_cfa_offset -8
    .cfi_restore \register
.endm

    .section .note.GNU-stack, "", @progbits
