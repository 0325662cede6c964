// What the AES-NI and VAES kernels have in common.

#define KEYS   AX
#define BATCH  BX
#define SEED   CX  // the seed of the unit that the next masks belong to
#define LEFT   DX  // bytes left in that unit
#define SRC    SI
#define DST    DI
#define END    R8  // of the source
#define MASKS  R9  // this chunk's masks, on the stack
#define NEXT   R10 // the next chunk's
#define CRC    R11
#define BEHIND R12 // the chunk being digested

// LOAD_BATCH sets the registers above from KEYS and BATCH. The frame must hold
// two chunks and 32 bytes for alignment. The first chunk has nothing behind it,
// so it digests the key schedule, and DIGESTED discards the result.
#define LOAD_BATCH(chunk) \
	MOVQ batch_src(BATCH), SRC;        \
	MOVQ batch_dst(BATCH), DST;        \
	MOVQ batch_size(BATCH), END;       \
	ADDQ SRC, END;                     \
	MOVQ batch_unitBytes(BATCH), LEFT; \
	LEAQ batch_seeds(BATCH), SEED;     \
	LEAQ 31(SP), NEXT;                 \
	ANDQ $~31, NEXT;                   \
	LEAQ chunk(NEXT), MASKS;           \
	MOVQ KEYS, BEHIND

#define DIGESTED \
	CMPQ    DST, batch_dst(BATCH); \
	CMOVLEQ batch_crc(BATCH), CRC; \
	MOVQ    DST, BEHIND

// FIRST_KEY leaves the offset of the first round key in r.
#define FIRST_KEY(r) \
	MOVQ schedule_first(KEYS), r; \
	SHLQ $4, r
