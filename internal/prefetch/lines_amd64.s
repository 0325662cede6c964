//go:build !purego

#include "textflag.h"

// func lines(start *byte, size int, write bool)
TEXT ·lines(SB), NOSPLIT, $0-17
	MOVQ start+0(FP), AX
	MOVQ size+8(FP), CX
	ADDQ AX, CX
	ANDQ $~63, AX
	CMPB write+16(FP), $0
	JNE  write

read:
	PREFETCHT0 (AX)
	ADDQ       $64, AX
	CMPQ       AX, CX
	JB         read
	RET

write:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX), which the assembler lacks
	ADDQ $64, AX
	CMPQ AX, CX
	JB   write
	RET
