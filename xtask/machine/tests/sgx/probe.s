# The probe enclave's code. The host passes a routine in rdx, and its arguments in rdi and rsi.
# EENTER gives rax = CSSA and rcx = the way out, which the routines keep in r11.

.macro mark name
.globl \name
\name:
.endm

.pushsection .rodata.probe, "a"
mark probe_start
    mov r11, rcx
    test rdx, rdx
    jz probe_notified
    jmp rdx

.Lleave:
    mov rbx, r11
    mov eax, 4
    enclu

# Counts rdi down.
mark probe_count
1:  dec rdi
    jnz 1b
    jmp .Lleave

# Counts rdi down, with AEX-Notify asked for in the first SSA frame.
mark probe_notify
    mov byte ptr fs:[{gpr} + 167], 1
1:  dec rdi
    jg 1b
    mov byte ptr fs:[{gpr} + 167], 0
    jmp .Lleave

# A notification enters with the zeros of an exit in rdx. This adds CSSA to the routine's [rsi],
# stores the interrupted rip after it, and drops to the first frame with EDECCSSA.
mark probe_notified
    mov byte ptr fs:[{gpr} + 167], 0
    mov rsi, fs:[{gpr} + 48]
    mov rdi, fs:[{gpr} + 56]
    add [rsi], rax
    mov rax, fs:[{gpr} + 136]
    mov [rsi + 8], rax
    mov eax, 9
    enclu
    jmp probe_notify

# Writes 1 to [rsi], then waits for 2 there, with rsp, rbp and other registers set to junk.
mark probe_wait
    mov r9, rsp
    mov r10, rbp
    mov rsp, -1
    .irp register, rbp, rdx, rdi, r8, r12, r13, r14, r15
    mov \register, rsp
    .endr
    pcmpeqd xmm7, xmm7
    fld1
    mov qword ptr [rsi], 1
1:  cmp qword ptr [rsi], 2
    jne 1b
    fninit
    mov rsp, r9
    mov rbp, r10
    jmp .Lleave

# Each of these runs one instruction that faults, in the middle of a block and with flags that
# TCG has yet to compute. A second entry moves the saved rip (at rdi) past it, as a runtime would.
.macro faulting name, instruction:vararg
mark \name
    test eax, eax
    jnz .Lskip
    mov eax, 39
    xor ebx, ebx
    cmp ebx, eax
mark \name\()_fault
    \instruction
    jmp .Lleave
.endm
    faulting probe_syscall, syscall
    faulting probe_cpuid, cpuid
    faulting probe_int80, int 0x80
    faulting probe_ud2, ud2
    faulting probe_divide, div ebx
    faulting probe_store, mov [rdi], eax

.Lskip:
    add qword ptr [rdi], 2
    fninit
    pxor xmm3, xmm3
    xor eax, eax
    jmp .Lleave

# Loads the FXSAVE image at [rsi] and the flags after it, faults, and stores both back.
mark probe_state
    test eax, eax
    jnz .Lskip
    fxrstor64 [rsi]
    push qword ptr [rsi + 512]
    popfq
    ud2
    pushfq
    pop qword ptr [rsi + 512]
    fxsave64 [rsi]
    cld
    fninit
    push 0x1f80
    ldmxcsr [rsp]
    pop rax
    jmp .Lleave

# Carries flags and sums across the ends of blocks, where interrupts land, until [rsi] is not zero.
# Then [rsi + 8] has the number of rounds, or -1 if anything went wrong.
mark probe_stress
    xor edi, edi
    fldz
    pxor xmm5, xmm5
    mov eax, 1
    movq xmm6, rax
1:  inc rdi
    fld1
    paddq xmm5, xmm6
    std
    xor eax, eax
    cmp rax, rdi
    jmp 2f
2:  jae 9f
    jns 9f
    mov rdx, rsi
    lodsb
    xchg rdx, rsi
    cld
    faddp
    inc rdx
    cmp rdx, rsi
    jmp 3f
3:  jne 9f
    jc 9f
    cmp qword ptr [rsi], 0
    je 1b
    fistp qword ptr [rsi + 8]
    movq rax, xmm5
    cmp rax, rdi
    jne 9f
    cmp rdi, [rsi + 8]
    je .Lleave
9:  cld
    fninit
    mov qword ptr [rsi + 8], -1
    jmp .Lleave

# Stores the FS base, the GS base and the way out at [rsi].
mark probe_bases
    rdfsbase rax
    mov [rsi], rax
    rdgsbase rax
    mov [rsi + 8], rax
    mov [rsi + 16], r11
    jmp .Lleave

# Adds its own address to the first word of each page from rdi up to rsi.
mark probe_touch
1:  add [rdi], rdi
    add rdi, 4096
    cmp rdi, rsi
    jb 1b
    jmp .Lleave

# In the page at rdi: reports on itself to itself, and asks for the key that checks the report.
mark probe_attest
    mov r8, rdi
    mov rbx, r8
    lea rcx, [r8 + 512]
    lea rdx, [r8 + 1024]
    xor eax, eax
    enclu
    .irp at, 0, 16
    movups xmm0, [r8 + 1024 + 64 + \at]
    movups [r8 + \at], xmm0
    movups xmm0, [r8 + 1024 + 384 + \at]
    movups [r8 + 1536 + 40 + \at], xmm0
    .endr
    movups xmm0, [r8 + 1024 + 48]
    movups [r8 + 32], xmm0
    xor eax, eax
    enclu
    mov word ptr [r8 + 1536], 3
    lea rbx, [r8 + 1536]
    lea rcx, [r8 + 2048]
    mov eax, 1
    enclu
    jmp .Lleave
mark probe_end
.popsection
