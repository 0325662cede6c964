//go:build !purego

#include "textflag.h"

// func lines(start *byte, size int, write bool)
TEXT ·lines(SB), NOSPLIT, $0-17
	MOVD  start+0(FP), R0
	MOVD  size+8(FP), R1
	MOVBU write+16(FP), R2
	ADD   R0, R1
	AND   $~63, R0
	CBNZ  R2, write

read:
	PRFM (R0), PLDL1KEEP
	ADD  $64, R0
	CMP  R1, R0
	BLO  read
	RET

write:
	PRFM (R0), PSTL1KEEP
	ADD  $64, R0
	CMP  R1, R0
	BLO  write
	RET
