/* The self-test's enclave, as a whole ELF file in sgxprof's read-only data. rustc assembles it, so
 * a build needs no other tool.
 *
 * Each subsection is a part of the file, and each function adds its own entries to the tables:
 * 0 headers and code, 1 .eh_frame_hdr, 2 .eh_frame, 3 .symtab, 4 .strtab, 5 section headers.
 * No function keeps a frame pointer. */

.pushsection .rodata.sgxprof_enclave, "a"
.balign 64
.globl sgxprof_enclave_start, sgxprof_enclave_end
.hidden sgxprof_enclave_start, sgxprof_enclave_end

.macro enclave_segment type, flags, start, end, align
    .long \type, \flags
    .quad \start - .Lenclave, \start - .Lenclave, \start - .Lenclave
    .quad \end - \start, \end - \start, \align
.endm

/* Adds a string, and then in `back_to` the word that refers to it. */
.macro enclave_name text, back_to
    .subsection 4
9:  .asciz "\text"
    .subsection \back_to
    .long 9b - .Lenclave_strtab
.endm

.macro enclave_section name, type, flags, link=0, info=0, entry=0
    enclave_name .\name, 5
    .long \type
    .quad \flags, (.Lenclave_\name - .Lenclave) * (\flags / 2 & 1), .Lenclave_\name - .Lenclave
    .quad .Lenclave_\name\()_end - .Lenclave_\name
    .long \link, \info
    .quad 1, \entry
.endm

/* Ends a function that began at 7, with `rules` as its call frame instructions. */
.macro enclave_describe name, rules:vararg
8:
    .subsection 2
5:  .long 6f - 5b - 4, 5b + 4 - .Lenclave_eh_frame
    .long 7b - ., 8b - 7b
    .byte 0, \rules
    .balign 4, 0
6:
    .subsection 1
    .long 7b - .Lenclave_eh_frame_hdr, 5b - .Lenclave_eh_frame_hdr
    enclave_name \name, 3
    .byte 0x12, 0                       /* a global function */
    .short 1
    .quad 7b - .Lenclave, 8b - 7b
    .subsection 0
    .balign 64, 0xcc
.endm

/* `frame` is below 120, so that the subtraction has 4 bytes and the rule's operand one. */
.macro enclave_begin name, frame
.Lenclave_\name:
7:  sub $\frame, %rsp
.endm

.macro enclave_end name, frame
    add $\frame, %rsp
4:  ret
    /* advance_loc 4; def_cfa_offset; advance_loc1 to the return; def_cfa_offset 8 */
    enclave_describe \name, 0x44, 0x0e, \frame + 8, 0x02, 4b - 7b - 4, 0x0e, 8
.endm

/* The three leaves differ in one factor. A chain of multiplications takes the same time wherever
 * it lies in memory. */
.macro enclave_leaf name, factor
    enclave_begin \name, 8
    imul $\factor, %r9, %rcx
1:  imul %rax, %rax
    dec %rcx
    jnz 1b
    enclave_end \name, 8
.endm

.subsection 1
.Lenclave_eh_frame_hdr:
    .byte 1, 0x1b, 0x03, 0x3b           /* version, and the encodings of what follows */
    .long .Lenclave_eh_frame - .
    .long (.Lenclave_eh_frame_hdr_end - .Lenclave_eh_frame_hdr - 12) / 8
.subsection 2
    .balign 8, 0
.Lenclave_eh_frame:
    .long 20, 0                         /* the one CIE */
    .byte 1
    .asciz "zR"
    .byte 1, 0x78, 16, 1, 0x1b          /* factors 1 and -8, rip, addresses relative to themselves */
    .byte 0x0c, 7, 8, 0x90, 1, 0, 0     /* the CFA is rsp + 8, and rip lies below it */
.subsection 3
    .balign 8, 0
.Lenclave_symtab:
    .zero 24
.subsection 4
.Lenclave_strtab:
    .byte 0
.subsection 5
    .balign 8, 0
.Lenclave_sections:
    .zero 64
    enclave_section text, 1, 6
    enclave_section eh_frame_hdr, 1, 2
    enclave_section eh_frame, 1, 2
    enclave_section symtab, 2, 0, 5, 1, 24
    enclave_section strtab, 3, 0
sgxprof_enclave_end:

.subsection 0
sgxprof_enclave_start:
.Lenclave:
    .byte 0x7f, 'E', 'L', 'F', 2, 1, 1
    .zero 9
    .short 3, 62                        /* position-independent, x86-64 */
    .long 1
    .quad .Lenclave_text - .Lenclave, 64, .Lenclave_sections - .Lenclave
    .long 0
    .short 64, 56, 2, 64, 6, 5
    enclave_segment 1, 5, .Lenclave, .Lenclave_eh_frame_end, 4096
    enclave_segment 0x6474e550, 4, .Lenclave_eh_frame_hdr, .Lenclave_eh_frame_hdr_end, 4
    .balign 64, 0

/* EENTER comes here with rbx = the TCS, where the stack ends, and rcx = the way back.
 * rdi is a count above zero: of the pages at rsi, or if that is zero of rounds. rdx is a seed. */
.Lenclave_text:
7:  mov %rsp, %r8
    mov %rbx, %rsp
    push %r8
    push %rcx
    test %rsi, %rsi
    jz 1f
    call .Lenclave_touch_pages
    jmp 2f
1:  call .Lenclave_outer
2:  pop %rbx
    pop %rsp
    mov $4, %eax                        /* EEXIT */
    enclu
    enclave_describe entry, 0x07, 16    /* rip is undefined */

enclave_begin outer, 104
    call .Lenclave_middle
enclave_end outer, 104

enclave_begin middle, 24
    call .Lenclave_inner
enclave_end middle, 24

/* Rounds differ widely in length, and several fit between two ticks. So where one tick falls says
 * nothing about the next, which the limits on the shares rely on. */
enclave_begin inner, 56
1:  imul $69069, %edx, %edx
    inc %edx
    mov %edx, %r9d
    shr $20, %r9d
    add $512, %r9d
    call .Lenclave_share_60
    call .Lenclave_share_30
    call .Lenclave_share_10
    dec %rdi
    jnz 1b
enclave_end inner, 56

enclave_leaf share_60, 6
enclave_leaf share_30, 3
enclave_leaf share_10, 1

enclave_begin touch_pages, 40
1:  movb $1, (%rsi)
    add $4096, %rsi
    dec %rdi
    jnz 1b
enclave_end touch_pages, 40
.Lenclave_text_end:

.subsection 1
.Lenclave_eh_frame_hdr_end:
.subsection 2
    .long 0
.Lenclave_eh_frame_end:
.subsection 3
.Lenclave_symtab_end:
.subsection 4
.Lenclave_strtab_end:
.popsection
