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
#define NEAR   R14 // where the VAES kernels have nothing left to prefetch
#define CRC2   R13 // of that chunk's second part, in the 256-bit VAES kernel

// LOAD_BATCH sets the registers above from KEYS and BATCH. The first chunk has nothing
// behind it, so the 128- and 256-bit kernels digest the key schedules, and DIGESTED discards the result.
#define LOAD_BATCH \
	MOVQ batch_src(BATCH), SRC;        \
	MOVQ batch_dst(BATCH), DST;        \
	MOVQ batch_size(BATCH), END;       \
	ADDQ SRC, END;                     \
	MOVQ batch_unitBytes(BATCH), LEFT; \
	LEAQ batch_seeds(BATCH), SEED;     \
	MOVQ KEYS, BEHIND

#define PREFETCH_DISTANCE(bytes) \
	MOVQ batch_rest(BATCH), NEAR; \
	LEAQ -bytes(SRC)(NEAR*1), NEAR

// PLACE_MASKS needs a frame of two chunks, and 32 bytes for alignment.
#define PLACE_MASKS(chunk) \
	LEAQ 31(SP), NEXT; \
	ANDQ $~31, NEXT;   \
	LEAQ chunk(NEXT), MASKS

// DIGEST_HALVES takes 16 bytes from each half of a chunk: one chain of CRC32Q is slower than VAES.
#define DIGEST_HALVES(at, half) \
	CRC32Q (at)(BEHIND), CRC;       \
	CRC32Q (at+half)(BEHIND), CRC2; \
	CRC32Q (at+8)(BEHIND), CRC;     \
	CRC32Q (at+half+8)(BEHIND), CRC2

// JOIN_DIGESTS moves CRC past the second half, adds CRC2 and clears it. It overwrites x.
#define JOIN_DIGESTS(skip, x) \
	VMOVD      CRC, x;         \
	VPCLMULQDQ $0, skip, x, x; \
	VMOVQ      x, TEMP;        \
	XORL       CRC, CRC;       \
	CRC32Q     TEMP, CRC;      \
	XORL       CRC2, CRC;      \
	XORL       CRC2, CRC2

#define DIGESTED \
	CMPQ    DST, batch_dst(BATCH); \
	CMOVLEQ batch_crc(BATCH), CRC; \
	MOVQ    DST, BEHIND

// FIRST_KEY leaves the offset of the first round key in r.
#define FIRST_KEY(r) \
	MOVQ schedule_first(KEYS), r; \
	SHLQ $4, r
