//go:build !purego

#include "go_asm.h"
#include "textflag.h"
#include "registers_amd64.h"

// Z0-Z7 hold a chunk of 32 blocks, four in each, and Z16-Z23 their masks added to the last round key.
//
// A carry-less multiply takes as long as four AES rounds, and the digest needs 16 for each chunk. So the masks make
// do with four: all come from the first eight, by moving whole bytes.
#define KEY      Z8
#define PRODUCT  Z9
#define CARRY    Z10
#define POLY     Z11 // 0x87 less the 1 that rotating has already added
#define FIRST    Z14 // the first round key added to the last
#define LAST     Z15
#define BASE0    Z24 // masks 0 to 3
#define BASE1    Z25 // masks 4 to 7
#define TOP0     Z12 // their top bytes, as tops lays them out
#define TOP1     Z13
#define CARRIES0 Z26 // what reduces them after a rotation by 1, 2 or 3 bytes
#define CARRIES1 Z27
#define TEMP     R15

#define XOR3 VPTERNLOGQ $0x96,

#define PAIR(table, at, low, high) \
	DATA table<>+(at)(SB)/8, $(low); \
	DATA table<>+(at+8)(SB)/8, $(high)
#define EACH_LANE(table, at, low, high) \
	PAIR(table, at, low, high); PAIR(table, at+16, low, high); PAIR(table, at+32, low, high); PAIR(table, at+48, low, high)
#define SHIFT(n) PAIR(left, 16*n, n, n); PAIR(right, 16*n, 64-n, 64-n)

SHIFT(0); SHIFT(1); SHIFT(2); SHIFT(3); SHIFT(4); SHIFT(5); SHIFT(6); SHIFT(7)
GLOBL left<>(SB), RODATA|NOPTR, $128
GLOBL right<>(SB), RODATA|NOPTR, $128
DATA poly<>+0(SB)/8, $0x86
GLOBL poly<>(SB), RODATA|NOPTR, $8

// tops is a shuffle. The low half gets a mask's top byte, its top two and its top three, with room for each product
// to grow by a byte. The high half gets its top four. An index of 0x80 gives zero.
EACH_LANE(tops, 0, 0x0f0e0d800f0e800f, 0x808080800f0e0d0c)
GLOBL tops<>(SB), RODATA|NOPTR, $64

// picks is three shuffles, each of which takes one of the low half's products.
EACH_LANE(picks, 0, 0x8080808080800100, 0x8080808080808080)
EACH_LANE(picks, 64, 0x8080808080040302, 0x8080808080808080)
EACH_LANE(picks, 128, 0x8080808008070605, 0x8080808080808080)
GLOBL picks<>(SB), RODATA|NOPTR, $192

// FROM_SEED makes masks 4i to 4i+3: the seed rotated left by as many bits, and reduced.
#define FROM_SEED(i, base) \
	VPSRLVQ    right<>+(64*i)(SB), TOP1, CARRY; \
	VPSLLVQ    left<>+(64*i)(SB), TOP0, base;   \
	VPCLMULQDQ $0, POLY, CARRY, PRODUCT;        \
	XOR3       PRODUCT, CARRY, base

// START_UNIT borrows TOP0 for the seed, and TOP1 for the seed with its halves exchanged.
#define START_UNIT \
	VBROADCASTI32X4 (SEED), TOP0;      \
	VPSHUFD         $0x4e, TOP0, TOP1; \
	FROM_SEED(0, BASE0); FROM_SEED(1, BASE1)

#define CARRIES(base, top, carries) \
	VPSHUFB    tops<>(SB), base, top; \
	VPCLMULQDQ $0, POLY, top, carries

// STEP_MASK makes base times x^(8n), added to the last round key.
#define STEP_MASK(n, base, carries, mask) \
	VPALIGNR $(16-n), base, base, mask;              \
	VPSHUFB  picks<>+(64*n-64)(SB), carries, CARRY; \
	XOR3     LAST, CARRY, mask

// ADVANCE multiplies base by x^32, for the next chunk.
#define ADVANCE(base, top) \
	VPALIGNR   $12, base, base, base;   \
	VPCLMULQDQ $0x01, POLY, top, CARRY; \
	VPXORQ     CARRY, base, base

// PREFETCHW at(DI), which the assembler lacks, takes the line from any core that has read it.
#define PREFETCH_LINE(at) \
	PREFETCHT0 (at)(SRC); \
	BYTE $0x0f; BYTE $0x0d; BYTE $0x8f; LONG $(at)

#define PREFETCH(at) \
	PREFETCH_LINE(at); PREFETCH_LINE(at+64); PREFETCH_LINE(at+128); PREFETCH_LINE(at+192); \
	PREFETCH_LINE(at+256); PREFETCH_LINE(at+320); PREFETCH_LINE(at+384); PREFETCH_LINE(at+448)

#define LOAD(i, z, mask) \
	VMOVDQU64 (64*i)(SRC), z; \
	XOR3      FIRST, mask, z

#define ROUND(slot) \
	VBROADCASTI32X4 (16*slot)(KEYS), KEY;                               \
	AES KEY, Z0, Z0; AES KEY, Z1, Z1; AES KEY, Z2, Z2; AES KEY, Z3, Z3; \
	AES KEY, Z4, Z4; AES KEY, Z5, Z5; AES KEY, Z6, Z6; AES KEY, Z7, Z7

#define STORE(i, z, lastKey) \
	AESLAST   lastKey, z, z; \
	VMOVDQU64 z, (64*i)(DST)

#define DIGEST(i, sum)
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
#define SUM0    Z28 // SUM0 and then SUM1 are 128 bytes with the same CRC as all that was folded into them.
#define SUM1    Z29
#define BY_1024 Z30

// To move 128 bits on by d, their halves are multiplied by x^(d+31) and x^(d-33), modulo Castagnoli's polynomial and
// reflected. toLast has d from 896 down to 0, in steps of 128.
PAIR(by1024, 0, 0x6992cea2, 0x0d3b6092)
GLOBL by1024<>(SB), RODATA|NOPTR, $16
PAIR(toLast, 0, 0x2ad91c30, 0x47db8317)
PAIR(toLast, 16, 0xc49f4f67, 0x0715ce53)
PAIR(toLast, 32, 0x083a6eec, 0x39d3b296)
PAIR(toLast, 48, 0x740eef02, 0x9e4addf8)
PAIR(toLast, 64, 0x1c291d04, 0xddc0152b)
PAIR(toLast, 80, 0x3da6d0cb, 0xba4fc28e)
PAIR(toLast, 96, 0xf20c0dfe, 0x493c7d27)
PAIR(toLast, 112, 0x00000001, 0xa9cdda0d)
GLOBL toLast<>(SB), RODATA|NOPTR, $128

// rewind is the same for a low half and d = -5120: back past one chunk and the two sums.
DATA rewind<>+0(SB)/8, $0xcf3fcf97
GLOBL rewind<>(SB), RODATA|NOPTR, $64
GLOBL zeroes<>(SB), RODATA|NOPTR, $512

// START_DIGEST gives the first chunk zeroes to digest, and puts the CRC so far where folding will bring it to the
// first bytes of the ciphertext.
#define START_DIGEST \
	LEAQ            zeroes<>(SB), BEHIND;       \
	VBROADCASTI32X4 by1024<>(SB), BY_1024;      \
	VMOVD           batch_crc(BATCH), X0;       \
	VPCLMULQDQ      $0, rewind<>(SB), Z0, SUM0; \
	VPXORQ          SUM1, SUM1, SUM1

#define MOVE(by, sum, low) \
	VPCLMULQDQ $0x00, by, sum, low; \
	VPCLMULQDQ $0x11, by, sum, sum

#define FOLD(next, sum) \
	MOVE(BY_1024, sum, PRODUCT); \
	XOR3 next, PRODUCT, sum

#define DIGEST(i, sum) FOLD((64*i)(BEHIND), sum)

// func encryptDigestVAES512(s *schedule, b *batch)
TEXT ·encryptDigestVAES512(SB), NOSPLIT, $0-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "vaes512_amd64.h"
	FOLD(Z0, SUM0); FOLD(Z1, SUM1); FOLD(Z2, SUM0); FOLD(Z3, SUM1)
	FOLD(Z4, SUM0); FOLD(Z5, SUM1); FOLD(Z6, SUM0); FOLD(Z7, SUM1)

	// Move all eight lanes to the last, add them up, and take the CRC of those 16 bytes.
	MOVE(toLast<>(SB), SUM0, Z0)
	MOVE(toLast<>+64(SB), SUM1, Z1)
	XOR3          SUM0, Z1, Z0
	VPXORQ        SUM1, Z0, Z0
	VEXTRACTI64X4 $1, Z0, Y1
	VPXOR         Y1, Y0, Y0
	VEXTRACTI128  $1, Y0, X1
	VPXOR         X1, X0, X0
	XORL          CRC, CRC
	VMOVQ         X0, TEMP
	CRC32Q        TEMP, CRC
	VPEXTRQ       $1, X0, TEMP
	CRC32Q        TEMP, CRC
	MOVL          CRC, batch_crc(BATCH)
	VZEROUPPER
	RET
