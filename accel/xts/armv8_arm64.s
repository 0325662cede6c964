//go:build !purego

#include "go_asm.h"
#include "funcdata.h"
#include "textflag.h"

// V0-V7 hold a chunk of 8 blocks, V8-V15 their masks, and V17-V31 the round keys.
// The integer units, otherwise idle, make the masks and leave the vector pipes to AES.
#define KEYS   R0
#define BATCH  R1
#define SEED   R2  // the seed of the unit that the next masks belong to
#define LEFT   R3  // bytes left in that unit
#define SRC    R4
#define DST    R5
#define END    R6  // of the source
#define MASKS  R7  // the next chunk's masks, on the stack
#define LOW    R8
#define HIGH   R9
#define TEMP   R10
#define POLY   R11
#define SHORT  R12 // not zero for AES-128
#define CRC    R13
#define BEHIND R14 // the chunk being digested
#define WORD0  R15
#define WORD1  R16
#define NEAR   R19 // where nothing is left to prefetch

#define LOAD_KEYS \
	MOVD   schedule_first(KEYS), SHORT;                     \
	MOVD   KEYS, TEMP;                                      \
	VLD1.P 64(TEMP), [V17.B16, V18.B16, V19.B16, V20.B16]; \
	VLD1.P 64(TEMP), [V21.B16, V22.B16, V23.B16, V24.B16]; \
	VLD1.P 64(TEMP), [V25.B16, V26.B16, V27.B16, V28.B16]; \
	VLD1   (TEMP), [V29.B16, V30.B16, V31.B16]

// MASK stores the next chunk's mask i, and multiplies HIGH:LOW by x.
#define MASK(i) \
	STP  (LOW, HIGH), (16*i)(MASKS); \
	AND  HIGH->63, POLY, TEMP;       \
	EXTR $63, LOW, HIGH, HIGH;       \
	EOR  LOW<<1, TEMP, LOW

// One side is a host's page, seldom in this core's cache, and too short for the hardware prefetcher to catch up.
#define PREFETCH(at) \
	PRFM (at)(SRC), PLDL1KEEP; PRFM (at+64)(SRC), PLDL1KEEP; \
	PRFM (at)(DST), PSTL1KEEP; PRFM (at+64)(DST), PSTL1KEEP

#define LOAD(i, f0, f1, m0, m1) \
	FLDPQ (16*i)(SRC), (f0, f1); \
	FLDPQ (16*i)(MASKS), (m0, m1)

#define XOR(m, v) VEOR m.B16, v.B16, v.B16

// Cores fuse the two halves of a round only when they are adjacent.
#define PAIR(key, v) \
	AES key.B16, v.B16; \
	MIX v.B16, v.B16

#define ROUND(key) \
	PAIR(key, V0); PAIR(key, V1); PAIR(key, V2); PAIR(key, V3); \
	PAIR(key, V4); PAIR(key, V5); PAIR(key, V6); PAIR(key, V7)

// LAST_ROUND expects the last round key to be in the mask m already.
#define LAST_ROUND(m, v) \
	AES V30.B16, v.B16; \
	XOR(m, v)

#define DIGEST(i)
#define AES AESD
#define MIX AESIMC

// func decryptARMv8(s *schedule, b *batch)
TEXT ·decryptARMv8(SB), 0, $144-16
	MOVD s+0(FP), KEYS
	MOVD b+8(FP), BATCH
#include "armv8_arm64.h"
	RET

#undef AES
#undef MIX
#define AES AESE
#define MIX AESMC

// func encryptARMv8(s *schedule, b *batch)
TEXT ·encryptARMv8(SB), 0, $144-16
	MOVD s+0(FP), KEYS
	MOVD b+8(FP), BATCH
#include "armv8_arm64.h"
	RET

#undef DIGEST
#define DIGESTING
#define DIGEST(i) \
	LDP     (16*i)(BEHIND), (WORD0, WORD1); \
	CRC32CX WORD0, CRC;                     \
	CRC32CX WORD1, CRC

// func encryptDigestARMv8(s *schedule, b *batch)
TEXT ·encryptDigestARMv8(SB), 0, $144-16
	MOVD s+0(FP), KEYS
	MOVD b+8(FP), BATCH
#include "armv8_arm64.h"
	DIGEST(0); DIGEST(1); DIGEST(2); DIGEST(3)
	DIGEST(4); DIGEST(5); DIGEST(6); DIGEST(7)
	MOVW CRC, batch_crc(BATCH)
	RET

// func encryptTweaks(s *schedule, seeds *Tweak, count int, low, high, stepLow, stepHigh uint64)
TEXT ·encryptTweaks(SB), NOSPLIT, $0-56
	MOVD s+0(FP), KEYS
	MOVD seeds+8(FP), SEED
	MOVD count+16(FP), LEFT
	MOVD low+24(FP), LOW
	MOVD high+32(FP), HIGH
	MOVD stepLow+40(FP), WORD0
	MOVD stepHigh+48(FP), WORD1
	LOAD_KEYS

tweak:
	FMOVD LOW, F0
	VMOV  HIGH, V0.D[1]
	CBNZ  SHORT, aes128
	PAIR(V17, V0); PAIR(V18, V0); PAIR(V19, V0); PAIR(V20, V0)

aes128:
	PAIR(V21, V0); PAIR(V22, V0); PAIR(V23, V0); PAIR(V24, V0); PAIR(V25, V0)
	PAIR(V26, V0); PAIR(V27, V0); PAIR(V28, V0); PAIR(V29, V0)
	LAST_ROUND(V31, V0)
	VST1.P [V0.B16], 16(SEED)
	ADDS   WORD0, LOW
	ADC    WORD1, HIGH
	SUBS   $1, LEFT
	BNE    tweak
	RET
