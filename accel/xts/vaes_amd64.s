//go:build !purego

#include "go_asm.h"
#include "funcdata.h"
#include "textflag.h"
#include "registers_amd64.h"

// Y0-Y7 hold a chunk of 16 blocks, two in each.
#define KEY     Y8
#define MASK    Y9
#define CARRY   Y10
#define POLY    Y11 // 0x87 less the 1 that rotating has already added
#define BASE    Y12 // the next chunk's first mask, in both lanes
#define SWAPPED Y13 // BASE with its 64-bit halves exchanged
#define FIRST   Y14 // the first round key
#define TEMP    R15

#define LANES(table, i, a, b) \
	DATA table<>+(32*i)(SB)/8, $a;    \
	DATA table<>+(32*i+8)(SB)/8, $a;  \
	DATA table<>+(32*i+16)(SB)/8, $b; \
	DATA table<>+(32*i+24)(SB)/8, $b

LANES(left, 0, 0, 1); LANES(left, 1, 2, 3); LANES(left, 2, 4, 5); LANES(left, 3, 6, 7)
GLOBL left<>(SB), RODATA|NOPTR, $128
LANES(right, 0, 64, 63); LANES(right, 1, 62, 61); LANES(right, 2, 60, 59); LANES(right, 3, 58, 57)
GLOBL right<>(SB), RODATA|NOPTR, $128
LANES(poly, 0, 0x86, 0x86)
GLOBL poly<>(SB), RODATA|NOPTR, $32

// REDUCE finishes a multiplication by a power of x: r has been rotated left,
// and the low half of CARRY holds the bits that came round.
#define REDUCE(r) \
	VPCLMULQDQ $0, POLY, CARRY, CARRY; \
	VPXOR      CARRY, r, r

// TIMES_BYTES multiplies r by x^(8n).
#define TIMES_BYTES(n, r) \
	VPSRLDQ  $(16-n), r, CARRY; \
	VPALIGNR $(16-n), r, r, r;  \
	REDUCE(r)

// EARLY_MASKS stores the next chunk's masks 2i and 2i+1: BASE times x^2i and x^(2i+1).
#define EARLY_MASKS(i) \
	VPSLLVQ left<>+(32*i)(SB), BASE, MASK;      \
	VPSRLVQ right<>+(32*i)(SB), SWAPPED, CARRY; \
	VPXOR   CARRY, MASK, MASK;                  \
	REDUCE(MASK);                               \
	VMOVDQA MASK, (32*i)(NEXT)

// LATE_MASKS follows EARLY_MASKS(i), and stores the two that come 8 blocks later.
#define LATE_MASKS(i) \
	TIMES_BYTES(1, MASK); \
	VMOVDQA MASK, (32*i+128)(NEXT)

// One side is a host's page, seldom in this core's cache, and too short for the hardware prefetcher to catch up.
#define PREFETCH(at) \
	PREFETCHT0 (at)(SRC); PREFETCHT0 (at+64)(SRC); PREFETCHT0 (at+128)(SRC); PREFETCHT0 (at+192)(SRC); \
	PREFETCHT0 (at)(DST); PREFETCHT0 (at+64)(DST); PREFETCHT0 (at+128)(DST); PREFETCHT0 (at+192)(DST)

#define LOAD(i, y) \
	VPXOR (32*i)(SRC), FIRST, y; \
	VPXOR (32*i)(MASKS), y, y

#define ROUND(slot) \
	VBROADCASTI128 (16*slot)(KEYS), KEY;                                \
	AES KEY, Y0, Y0; AES KEY, Y1, Y1; AES KEY, Y2, Y2; AES KEY, Y3, Y3; \
	AES KEY, Y4, Y4; AES KEY, Y5, Y5; AES KEY, Y6, Y6; AES KEY, Y7, Y7

#define STORE(i, y) \
	VPXOR   (32*i)(MASKS), KEY, MASK; \
	AESLAST MASK, y, y;               \
	VMOVDQU y, (32*i)(DST)

#define DIGEST(i)
#define AES VAESDEC
#define AESLAST VAESDECLAST

// func decryptVAES(s *schedule, b *batch)
TEXT ·decryptVAES(SB), 0, $544-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "vaes_amd64.h"
	VZEROUPPER
	RET

#undef AES
#undef AESLAST
#define AES VAESENC
#define AESLAST VAESENCLAST

// func encryptVAES(s *schedule, b *batch)
TEXT ·encryptVAES(SB), 0, $544-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "vaes_amd64.h"
	VZEROUPPER
	RET

#undef DIGEST
#define DIGESTING
#define DIGEST(i) DIGEST_HALVES(16*i, 128)

// x^(8*128-33) modulo Castagnoli's polynomial, reflected.
DATA skip128<>+0(SB)/8, $0x0d3b6092
GLOBL skip128<>(SB), RODATA|NOPTR, $16

// func encryptDigestVAES(s *schedule, b *batch)
TEXT ·encryptDigestVAES(SB), 0, $544-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "vaes_amd64.h"
	DIGEST(0); DIGEST(1); DIGEST(2); DIGEST(3)
	DIGEST(4); DIGEST(5); DIGEST(6); DIGEST(7)
	JOIN_DIGESTS(skip128<>(SB), X10)
	MOVL CRC, batch_crc(BATCH)
	VZEROUPPER
	RET

// func extendedFeatures() uint32
TEXT ·extendedFeatures(SB), NOSPLIT, $0-4
	MOVL $7, AX
	XORL CX, CX
	CPUID
	MOVL CX, ret+0(FP)
	RET
