//go:build !purego

#include "textflag.h"

// To move 128 bits on by d, their halves are multiplied by x^(d+31) and x^(d-33), modulo the polynomial and reflected.
DATA by2048<>+0(SB)/8, $0xdcb17aa4
DATA by2048<>+8(SB)/8, $0xb9e02b86
GLOBL by2048<>(SB), RODATA|NOPTR, $16
DATA by512<>+0(SB)/8, $0x740eef02
DATA by512<>+8(SB)/8, $0x9e4addf8
GLOBL by512<>(SB), RODATA|NOPTR, $16

// FOLD moves z on by the distance in Z4, and adds next.
#define FOLD(next, z) \
	VPCLMULQDQ $0x00, Z4, z, Z5; \
	VPCLMULQDQ $0x11, Z4, z, z;  \
	VPTERNLOGQ $0x96, next, Z5, z

// func fold(crc uint32, data []byte) uint32
TEXT ·fold(SB), NOSPLIT, $64-36
	MOVL crc+0(FP), AX
	MOVQ data_base+8(FP), SI
	MOVQ data_len+16(FP), CX
	CMPQ CX, $256
	JB   words

	VMOVD           AX, X0
	VPXORQ          (SI), Z0, Z0
	VMOVDQU64       64(SI), Z1
	VMOVDQU64       128(SI), Z2
	VMOVDQU64       192(SI), Z3
	VBROADCASTI32X4 by2048<>(SB), Z4
	JMP             advance

	PCALIGN $32
chunk:
	FOLD((SI), Z0); FOLD(64(SI), Z1); FOLD(128(SI), Z2); FOLD(192(SI), Z3)

advance:
	ADDQ $256, SI
	SUBQ $256, CX
	CMPQ CX, $256
	JAE  chunk

	// What is left has the same CRC as all that was folded into it.
	VBROADCASTI32X4 by512<>(SB), Z4
	FOLD(Z1, Z0); FOLD(Z2, Z0); FOLD(Z3, Z0)
	VMOVDQU64       Z0, (SP)
	VZEROUPPER
	XORL            AX, AX
	CRC32Q (SP), AX; CRC32Q 8(SP), AX; CRC32Q 16(SP), AX; CRC32Q 24(SP), AX
	CRC32Q 32(SP), AX; CRC32Q 40(SP), AX; CRC32Q 48(SP), AX; CRC32Q 56(SP), AX

words:
	CMPQ   CX, $8
	JB     bytes
	CRC32Q (SI), AX
	ADDQ   $8, SI
	SUBQ   $8, CX
	JMP    words

bytes:
	TESTQ  CX, CX
	JZ     done
	CRC32B (SI), AX
	INCQ   SI
	DECQ   CX
	JMP    bytes

done:
	MOVL AX, ret+32(FP)
	RET
