//go:build !purego

#include "go_asm.h"
#include "textflag.h"
#include "registers_amd64.h"

// Z0-Z7 hold a chunk of 32 blocks, four in each. Z16-Z23 hold the next chunk's
// masks, and Z24-Z31 this one's added to the last round key.
#define KEY     Z8
#define PRODUCT Z9
#define CARRY   Z10
#define POLY    Z11 // 0x87 less the 1 that rotating has already added
#define BASE    Z12 // the next chunk's first mask, in every lane
#define SWAPPED Z13 // BASE with its 64-bit halves exchanged
#define FIRST   Z14 // the first round key
#define LAST    Z15
#define TEMP    R15

#define XOR3 VPTERNLOGQ $0x96,

#define SHIFT(n) \
	DATA left<>+(16*(n))(SB)/8, $(n);       \
	DATA left<>+(16*(n)+8)(SB)/8, $(n);     \
	DATA right<>+(16*(n))(SB)/8, $(64-(n)); \
	DATA right<>+(16*(n)+8)(SB)/8, $(64-(n))
#define SHIFTS(i) SHIFT(4*i); SHIFT(4*i+1); SHIFT(4*i+2); SHIFT(4*i+3)

SHIFTS(0); SHIFTS(1); SHIFTS(2); SHIFTS(3); SHIFTS(4); SHIFTS(5); SHIFTS(6); SHIFTS(7)
GLOBL left<>(SB), RODATA|NOPTR, $512
GLOBL right<>(SB), RODATA|NOPTR, $512
DATA poly<>+0(SB)/8, $0x86
GLOBL poly<>(SB), RODATA|NOPTR, $8

// MASKS_OF makes the next chunk's masks 4i to 4i+3: BASE rotated left by as many bits, and reduced.
#define MASKS_OF(i, mask) \
	VPSRLVQ    right<>+(64*i)(SB), SWAPPED, CARRY; \
	VPSLLVQ    left<>+(64*i)(SB), BASE, mask;      \
	VPCLMULQDQ $0, POLY, CARRY, PRODUCT;           \
	XOR3       PRODUCT, CARRY, mask

// PREFETCHW at(DI), which the assembler lacks, takes the line from any core that has read it.
#define PREFETCH_LINE(at) \
	PREFETCHT0 (at)(SRC); \
	BYTE $0x0f; BYTE $0x0d; BYTE $0x8f; LONG $(at)

#define PREFETCH(at) \
	PREFETCH_LINE(at); PREFETCH_LINE(at+64); PREFETCH_LINE(at+128); PREFETCH_LINE(at+192); \
	PREFETCH_LINE(at+256); PREFETCH_LINE(at+320); PREFETCH_LINE(at+384); PREFETCH_LINE(at+448)

#define LOAD(i, z, mask, lastKey) \
	VMOVDQU64 (64*i)(SRC), z; \
	XOR3      FIRST, mask, z; \
	VPXORQ    LAST, mask, lastKey

#define ROUND(slot) \
	VBROADCASTI32X4 (16*slot)(KEYS), KEY;                               \
	AES KEY, Z0, Z0; AES KEY, Z1, Z1; AES KEY, Z2, Z2; AES KEY, Z3, Z3; \
	AES KEY, Z4, Z4; AES KEY, Z5, Z5; AES KEY, Z6, Z6; AES KEY, Z7, Z7

#define STORE(i, z, lastKey) \
	AESLAST   lastKey, z, z; \
	VMOVDQU64 z, (64*i)(DST)

#define DIGEST(i)
#define AES VAESDEC
#define AESLAST VAESDECLAST

// func decryptVAES512(s *schedule, b *batch)
TEXT ·decryptVAES512(SB), NOSPLIT, $0-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "vaes512_amd64.h"
	VZEROUPPER
	RET

#undef AES
#undef AESLAST
#define AES VAESENC
#define AESLAST VAESENCLAST

// func encryptVAES512(s *schedule, b *batch)
TEXT ·encryptVAES512(SB), NOSPLIT, $0-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "vaes512_amd64.h"
	VZEROUPPER
	RET

#undef DIGEST
#define DIGESTING
#define CRC1 R14
#define CRC3 R9
#define CRC4 R10

// DIGEST takes 16 bytes from each quarter of a chunk. A CRC32Q waits three cycles for the one before it, so with
// fewer chains the CRC would take longer than the cipher. All four start from zero, and so wait for no other chunk.
#define DIGEST_QUARTERS(at) \
	CRC32Q (at)(BEHIND), CRC1;     \
	CRC32Q (at+128)(BEHIND), CRC2; \
	CRC32Q (at+256)(BEHIND), CRC3; \
	CRC32Q (at+384)(BEHIND), CRC4
#define DIGEST(i) DIGEST_QUARTERS(16*i); DIGEST_QUARTERS(16*i+8)

// x^(8n-33) modulo Castagnoli's polynomial, reflected, moves a CRC past n bytes: 512, 384, 256 and 128.
DATA skips<>+0(SB)/8, $0xdd7e3b0c
DATA skips<>+8(SB)/8, $0xd270f1a2
DATA skips<>+16(SB)/8, $0xb9e02b86
DATA skips<>+24(SB)/8, $0x0d3b6092
GLOBL skips<>(SB), RODATA|NOPTR, $32

// SKIP leaves in x 64 bits that have the CRC of crc, moved on by the distance that skips has at the given place.
#define SKIP(crc, half, at, x) \
	VMOVD      crc, x; \
	VPCLMULQDQ $half, skips<>+at(SB), x, x

// JOIN_QUARTERS moves CRC and each chain to the end of the chunk, adds them up in CRC and clears the chains.
#define JOIN_QUARTERS \
	SKIP(CRC, 0x00, 0, X8);   \
	SKIP(CRC1, 0x10, 0, X9);  \
	SKIP(CRC2, 0x00, 16, X10); \
	XOR3   Z10, Z9, Z8;       \
	SKIP(CRC3, 0x10, 16, X9); \
	VPXOR  X9, X8, X8;        \
	VMOVQ  X8, TEMP;          \
	XORL   CRC, CRC;          \
	CRC32Q TEMP, CRC;         \
	XORL   CRC4, CRC;         \
	XORL   CRC1, CRC1; XORL CRC2, CRC2; XORL CRC3, CRC3; XORL CRC4, CRC4

// func encryptDigestVAES512(s *schedule, b *batch)
TEXT ·encryptDigestVAES512(SB), NOSPLIT, $0-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "vaes512_amd64.h"
	DIGEST(0); DIGEST(1); DIGEST(2); DIGEST(3)
	DIGEST(4); DIGEST(5); DIGEST(6); DIGEST(7)
	JOIN_QUARTERS
	MOVL CRC, batch_crc(BATCH)
	VZEROUPPER
	RET
