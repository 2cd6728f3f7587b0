// Lets a processor without VNNI run the real VNNI kernels, slowly, for testing. Preloaded into a
// program, it makes CPUID report the instructions, and carries out each `vpdpbusd` when it traps.
// Needs Linux, AVX-512 and CPUID faulting.

#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

// The parts of the signal frame's XSAVE area that hold vector registers.
enum { XMM = 1, YMM_HIGH = 2, ZMM_HIGH = 6, ZMM_16_TO_31 = 7, PARTS = 8, IN_USE_OFFSET = 512 };
static unsigned part_offset[PARTS] = {[XMM] = 160}, part_size[PARTS] = {[XMM] = 256};

typedef union {
    uint8_t unsigned_bytes[64];
    int8_t signed_bytes[64];
    uint32_t lanes[16];
} Vector;

// A part that is marked as unused holds stale bytes, and stands for zeros.
static uint8_t *part(ucontext_t *context, int index) {
    uint8_t *area = (uint8_t *)context->uc_mcontext.fpregs;
    if (!(area[IN_USE_OFFSET] >> index & 1)) {
        memset(area + part_offset[index], 0, part_size[index]);
        area[IN_USE_OFFSET] |= 1 << index;
    }
    return area + part_offset[index];
}

static void move_register(ucontext_t *context, int number, Vector *vector, bool store) {
    for (int quarter = 0; quarter < 4; quarter++) {
        uint8_t *saved = number >= 16  ? part(context, ZMM_16_TO_31) + 64 * (number - 16) + 16 * quarter
                         : quarter < 2 ? part(context, quarter ? YMM_HIGH : XMM) + 16 * number
                                       : part(context, ZMM_HIGH) + 32 * number + 16 * (quarter - 2);
        uint8_t *own = vector->unsigned_bytes + 16 * quarter;
        memcpy(store ? saved : own, store ? own : saved, 16);
    }
}

// Decodes a memory operand, and moves `next` past it.
static const uint8_t *address(const greg_t *general, int modrm, int x, int b, int unit, const uint8_t **next) {
    static const int NAMES[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                  REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    int mode = modrm >> 6, base = modrm & 7;
    bool has_index_byte = base == 4;
    int64_t result = 0;
    if (has_index_byte) {
        int sib = *(*next)++, index = (sib >> 3 & 7) | x << 3;
        result = index == 4 ? 0 : general[NAMES[index]] * (1 << (sib >> 6));
        base = sib & 7;
    }
    bool has_base = mode != 0 || base != 5;
    if (mode == 1) {
        result += (int8_t)*(*next)++ * unit;
    } else if (mode == 2 || !has_base) {
        int32_t displacement;
        memcpy(&displacement, *next, 4);
        *next += 4;
        result += displacement;
    }
    return (const uint8_t *)(result + (has_base ? general[NAMES[base | b << 3]] : has_index_byte ? 0 : (int64_t)*next));
}

// Carries out the next instruction if it is an unmasked `vpdpbusd`, in its VEX or EVEX form.
static bool emulate(ucontext_t *context) {
    greg_t *general = context->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)general[REG_RIP];
    bool evex = code[0] == 0x62;
    if (!evex && code[0] != 0xc4) return false;
    const uint8_t *next = code + (evex ? 4 : 3);
    if ((code[1] & 15) != 2 || (code[2] & 0x83) != 1 || *next++ != 0x50 || (evex && code[3] & 7)) return false;

    int modrm = *next++, r = !(code[1] & 0x80), x = !(code[1] & 0x40), b = !(code[1] & 0x20);
    int sum_number = (modrm >> 3 & 7) | r << 3 | (evex && !(code[1] & 0x10)) << 4;
    int codes_number = (~code[2] >> 3 & 15) | (evex && !(code[3] & 8)) << 4;
    int bytes = 16 << (evex ? code[3] >> 5 & 3 : code[2] >> 2 & 1);
    Vector sum, codes, inputs, result = {0};
    move_register(context, sum_number, &sum, false);
    move_register(context, codes_number, &codes, false);
    if (modrm >> 6 == 3) {
        move_register(context, (modrm & 7) | b << 3 | (evex && x) << 4, &inputs, false);
    } else {
        int size = evex && code[3] & 0x10 ? 4 : bytes;
        const uint8_t *memory = address(general, modrm, x, b, evex ? size : 1, &next);
        for (int at = 0; at < bytes; at += size) memcpy(inputs.unsigned_bytes + at, memory, size);
    }
    memcpy(&result, &sum, bytes);
    for (int at = 0; at < bytes; at++) result.lanes[at / 4] += codes.unsigned_bytes[at] * inputs.signed_bytes[at];
    move_register(context, sum_number, &result, true);
    general[REG_RIP] = (greg_t)next;
    return true;
}

static void on_illegal_instruction(int number, siginfo_t *, void *context) {
    if (!emulate(context)) signal(number, SIG_DFL);
    while (emulate(context)) {}
}

static void on_fault(int number, siginfo_t *info, void *context) {
    greg_t *general = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((void *)general[REG_RIP], "\x0f\xa2", 2)) {
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = general[REG_RAX], subleaf = general[REG_RCX], a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && subleaf == 0) a = a ? a : 1, c |= bit_AVX512VNNI;
    if (leaf == 7 && subleaf == 1) a |= bit_AVXVNNI;
    general[REG_RAX] = a, general[REG_RBX] = b, general[REG_RCX] = c, general[REG_RDX] = d;
    general[REG_RIP] += 2;
}

__attribute__((constructor)) static void install(void) {
    unsigned c, d;
    for (int index = YMM_HIGH; index < PARTS; index++) __cpuid_count(13, index, part_size[index], part_offset[index], c, d);
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
        perror("cannot make CPUID fault");
        exit(1);
    }
}
