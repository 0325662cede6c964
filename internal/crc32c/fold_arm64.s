//go:build !purego

#include "textflag.h"

// A CRC32CX can wait up to three cycles for the one before it, so each quarter of 512 bytes has a chain of its own.
// Folding all the data with PMULL would be no faster on most cores, which start only one in a cycle.
#define QUARTERS(at) \
	LDP     (at)(R1), (R6, R7);       \
	LDP     (at+128)(R1), (R8, R9);   \
	LDP     (at+256)(R1), (R10, R11); \
	LDP     (at+384)(R1), (R12, R13); \
	CRC32CX R6, R0; CRC32CX R8, R3; CRC32CX R10, R4; CRC32CX R12, R5; \
	CRC32CX R7, R0; CRC32CX R9, R3; CRC32CX R11, R4; CRC32CX R13, R5

// func fold(crc uint32, data []byte) uint32
TEXT ·fold(SB), NOSPLIT, $0-36
	MOVWU crc+0(FP), R0
	MOVD  data_base+8(FP), R1
	MOVD  data_len+16(FP), R2
	CMP   $512, R2
	BLO   words

	// x^(8n-33) modulo the polynomial, reflected, moves a CRC past n bytes: 384, 256 and 128.
	MOVD $0xd270f1a2, R3; FMOVD R3, F4
	MOVD $0xb9e02b86, R3; FMOVD R3, F5
	MOVD $0x0d3b6092, R3; FMOVD R3, F6

chunk:
	SUB     $512, R2
	MOVD    ZR, R3; MOVD ZR, R4; MOVD ZR, R5
	QUARTERS(0); QUARTERS(16); QUARTERS(32); QUARTERS(48)
	QUARTERS(64); QUARTERS(80); QUARTERS(96); QUARTERS(112)
	FMOVD   R0, F0; VPMULL V4.D1, V0.D1, V0.Q1
	FMOVD   R3, F1; VPMULL V5.D1, V1.D1, V1.Q1
	FMOVD   R4, F2; VPMULL V6.D1, V2.D1, V2.Q1
	VEOR    V2.B16, V1.B16, V1.B16
	VEOR    V1.B16, V0.B16, V0.B16
	FMOVD   F0, R6
	CRC32CX R6, ZR, R0
	EORW    R5, R0
	ADD     $512, R1
	CMP     $512, R2
	BHS     chunk

words:
	CMP     $8, R2
	BLO     bytes
	MOVD.P  8(R1), R6
	CRC32CX R6, R0
	SUB     $8, R2
	B       words

bytes:
	CBZ     R2, done
	MOVBU.P 1(R1), R6
	CRC32CB R6, R0
	SUB     $1, R2
	B       bytes

done:
	MOVW R0, ret+32(FP)
	RET
