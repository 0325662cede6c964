package accel

import (
	"runtime/debug"

	"github.com/npid-project/npid/internal/compressed"
	"github.com/npid-project/npid/internal/crc32c"
)

// pieceBytes is how much is moved before it is digested: source and result both fit a level 1 cache.
const pieceBytes = 16 << 10

// Inline returns the driver that runs each sequence at once, on the caller's core.
func Inline() Driver { return inlineDriver{} }

type inlineDriver struct{}

func (inlineDriver) Name() string { return "inline" }

// Open serves drivers that wrap this one. A channel calls the software directly.
func (inlineDriver) Open(func()) (Context, error) { return new(inlineContext), nil }

type inlineContext struct{ software }

func (*inlineContext) Poll() int { return 0 }
func (*inlineContext) Drain()    {}
func (*inlineContext) Close()    {}

func (c *inlineContext) Submit(s *Sequence) {
	err := c.run(s, s.inFlight)
	s.Complete(s.crc, err)
}

// software runs sequences on the caller's core.
type software struct {
	block [MaxBlockBytes]byte // holds the plaintext of a block that the region cuts
	codec compressed.Codec
}

// run does some stages of s, and leaves any digest in s.crc.
func (w *software) run(s *Sequence, some stages) (err error) {
	if s.region != nil {
		defer s.region.contain(&err, debug.SetPanicOnFault(true))
	}
	moves, digests := some&moveStage != 0, some&digestStage != 0
	switch {
	case moves && !s.reversed:
		if err := w.toBuffer(s, digests); err != nil {
			return err
		}
	case digests:
		s.crc = crc32c.Update(0, s.buffer)
	}
	if digests && s.checks && s.crc != s.wantCRC {
		return ErrDigest
	}
	if moves && s.reversed { // Last, so that damaged data never reaches the region.
		return w.fromBuffer(s)
	}
	return nil
}

// toBuffer fills the bound buffer chunk by chunk, and digests each while it is in the cache.
func (w *software) toBuffer(s *Sequence, digests bool) error {
	source := s.region.seek(s.regionOffset)
	source.touch(s.size, false)
	limit := pieceBytes
	if s.cipherOp == OpEncrypt && !s.compresses {
		limit = s.size // The kernel digests as it goes, and its prefetching would start again with each piece.
	}
	var crc uint32
	for offset := 0; offset < s.size; {
		dst := s.buffer[offset:min(offset+limit, s.size)]
		if s.cipherOp == 0 {
			if err := source.read(dst); err != nil {
				return err
			}
		} else {
			src, err := w.nextBlocks(s, &source, dst)
			if err != nil {
				return err
			}
			dst = dst[:len(src)]
			source.prefetchPage(0, s.size-offset-len(src), false)
			if digests && s.cipherOp == OpEncrypt {
				if !s.compresses {
					crc = s.cipher.encryptAndDigest(dst, src, offset, crc)
				} else if crc, err = w.compress(&s.cipher, dst, src, offset, crc); err != nil {
					return err
				}
				offset += len(dst)
				continue
			}
			if err := w.apply(s, dst, src, offset); err != nil {
				return err
			}
		}
		if digests {
			crc = crc32c.Update(crc, dst)
		}
		offset += len(dst)
	}
	if digests {
		s.crc = crc
	}
	return nil
}

// nextBlocks returns the cipher's input for as much of dst as is contiguous. It
// copies only a block that the region cuts, and never into dst: the bound buffer
// may be the storage itself, which must not see plaintext.
func (w *software) nextBlocks(s *Sequence, source *cursor, dst []byte) ([]byte, error) {
	if s.region == nil {
		return dst, nil
	}
	src := source.peek(len(dst), false)
	if n := len(src) &^ (s.cipher.BlockBytes - 1); n > 0 {
		source.skip(n)
		return src[:n], nil
	}
	src = w.block[:s.cipher.BlockBytes]
	return src, source.read(src)
}

func (w *software) fromBuffer(s *Sequence) error {
	if s.region == nil {
		return w.apply(s, s.buffer, s.buffer, 0)
	}
	sink := s.region.seek(s.regionOffset)
	sink.touch(s.size, true)
	if s.cipherOp == 0 {
		return sink.write(s.buffer)
	}
	blockBytes := s.cipher.BlockBytes
	for offset := 0; offset < s.size; {
		src := s.buffer[offset:]
		dst := sink.peek(len(src), true)
		if n := len(dst) &^ (blockBytes - 1); n > 0 {
			sink.prefetchPage(n, len(src)-n, true)
			if err := w.apply(s, dst[:n], src[:n], offset); err != nil {
				return err
			}
			sink.skip(n)
			offset += n
			continue
		}
		if err := w.apply(s, w.block[:blockBytes], src[:blockBytes], offset); err != nil {
			return err
		}
		if err := sink.write(w.block[:blockBytes]); err != nil {
			return err
		}
		offset += blockBytes
	}
	return nil
}
