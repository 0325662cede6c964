//go:build !purego

#include "go_asm.h"
#include "funcdata.h"
#include "textflag.h"
#include "registers_amd64.h"

// X0-X7 hold a chunk of 8 blocks. The integer units, otherwise idle, make the masks.
#define LOW  R13
#define HIGH R14
#define TEMP R15

// MASK stores the next chunk's mask i, and multiplies HIGH:LOW by x.
#define MASK(i) \
	MOVQ LOW, (16*i)(NEXT);    \
	MOVQ HIGH, (16*i+8)(NEXT); \
	ADDQ LOW, LOW;             \
	ADCQ HIGH, HIGH;           \
	SBBL TEMP, TEMP;           \
	ANDL $0x87, TEMP;          \
	XORQ TEMP, LOW

#define LOAD(i, x) \
	MOVOU (16*i)(SRC), x; \
	PXOR  X9, x;          \
	PXOR  (16*i)(MASKS), x

#define ROUND(slot) \
	MOVOU (16*slot)(KEYS), X8;                      \
	AES X8, X0; AES X8, X1; AES X8, X2; AES X8, X3; \
	AES X8, X4; AES X8, X5; AES X8, X6; AES X8, X7

#define STORE(i, x) \
	AESLAST X10, x;           \
	PXOR    (16*i)(MASKS), x; \
	MOVOU   x, (16*i)(DST)

#define DIGEST(i)
#define AES AESDEC
#define AESLAST AESDECLAST

// func decryptAESNI(s *schedule, b *batch)
TEXT ·decryptAESNI(SB), 0, $288-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "aesni_amd64.h"
	RET

#undef AES
#undef AESLAST
#define AES AESENC
#define AESLAST AESENCLAST

// func encryptAESNI(s *schedule, b *batch)
TEXT ·encryptAESNI(SB), 0, $288-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "aesni_amd64.h"
	RET

#undef DIGEST
#define DIGESTING
#define DIGEST(i) \
	CRC32Q (16*i)(BEHIND), CRC; \
	CRC32Q (16*i+8)(BEHIND), CRC

// func encryptDigestAESNI(s *schedule, b *batch)
TEXT ·encryptDigestAESNI(SB), 0, $288-16
	MOVQ s+0(FP), KEYS
	MOVQ b+8(FP), BATCH
#include "aesni_amd64.h"
	DIGEST(0); DIGEST(1); DIGEST(2); DIGEST(3)
	DIGEST(4); DIGEST(5); DIGEST(6); DIGEST(7)
	MOVL CRC, batch_crc(BATCH)
	RET

#define TWEAK_ROUND(slot) \
	MOVOU  (16*slot)(KEYS), X1; \
	AESENC X1, X0

// func encryptTweaks(s *schedule, seeds *Tweak, count int, low, high, stepLow, stepHigh uint64)
TEXT ·encryptTweaks(SB), NOSPLIT, $0-56
	MOVQ  s+0(FP), KEYS
	MOVQ  seeds+8(FP), SEED
	MOVQ  count+16(FP), LEFT
	MOVQ  low+24(FP), R8
	MOVQ  high+32(FP), R9
	FIRST_KEY(R10)
	MOVOU (KEYS)(R10*1), X2
	MOVOU (16*14)(KEYS), X3

tweak:
	MOVQ   R8, X0
	PINSRQ $1, R9, X0
	PXOR   X2, X0
	TESTQ  R10, R10
	JNZ    aes128
	TWEAK_ROUND(1); TWEAK_ROUND(2); TWEAK_ROUND(3); TWEAK_ROUND(4)

aes128:
	TWEAK_ROUND(5); TWEAK_ROUND(6); TWEAK_ROUND(7); TWEAK_ROUND(8); TWEAK_ROUND(9)
	TWEAK_ROUND(10); TWEAK_ROUND(11); TWEAK_ROUND(12); TWEAK_ROUND(13)
	AESENCLAST X3, X0
	MOVOU      X0, (SEED)
	ADDQ       $16, SEED
	ADDQ       stepLow+40(FP), R8
	ADCQ       stepHigh+48(FP), R9
	DECQ       LEFT
	JNZ        tweak
	RET
