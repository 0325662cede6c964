package accel

import (
	"hash/crc32"
	"runtime/debug"
)

// pieceBytes is how much is enciphered before it is digested: source and result both fit a level 1 cache.
const pieceBytes = 16 << 10

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Inline returns the driver that runs each sequence at once, on the caller's core.
func Inline() Driver { return inlineDriver{} }

type inlineDriver struct{}

func (inlineDriver) Name() string                 { return "inline" }
func (inlineDriver) Open(func()) (Context, error) { return new(inlineContext), nil }

type inlineContext struct {
	block [MaxBlockBytes]byte // holds a block that the region cuts in two
}

func (c *inlineContext) Submit(s *Sequence) { s.Complete(c.run(s)) }
func (*inlineContext) Poll() int            { return 0 }
func (*inlineContext) Drain()               {}
func (*inlineContext) Close()               {}

func (c *inlineContext) run(s *Sequence) (crc uint32, err error) {
	if s.region != nil {
		defer s.region.contain(&err, debug.SetPanicOnFault(true))
	}
	if s.reversed {
		return c.toRegion(s)
	}
	return c.fromRegion(s)
}

func (c *inlineContext) fromRegion(s *Sequence) (crc uint32, err error) {
	source := s.region.seek(s.regionOffset)
	for offset := 0; offset < s.size; offset += pieceBytes {
		piece := s.buffer[offset:min(offset+pieceBytes, s.size)]
		switch {
		case s.region != nil && s.cipherOp != 0:
			err = cipherFrom(s, &source, piece, offset)
		case s.region != nil:
			err = source.read(piece)
		case s.cipherOp != 0:
			s.cipher.apply(s.cipherOp, piece, piece, offset)
		}
		if err != nil {
			return 0, err
		}
		if s.digests {
			crc = crc32.Update(crc, castagnoli, piece)
		}
	}
	if s.checks && crc != s.wantCRC {
		return crc, ErrDigest
	}
	return crc, nil
}

// cipherFrom fills dst, which starts offset bytes into the sequence. It drops
// the copy except for a block that the region cuts.
func cipherFrom(s *Sequence, source *cursor, dst []byte, offset int) error {
	blockBytes := s.cipher.BlockBytes
	for len(dst) > 0 {
		src := source.peek(len(dst), false)
		n := len(src) &^ (blockBytes - 1)
		if n > 0 {
			source.skip(n)
		} else {
			n, src = blockBytes, dst
			if err := source.read(dst[:n]); err != nil {
				return err
			}
		}
		s.cipher.apply(s.cipherOp, dst[:n], src[:n], offset)
		dst, offset = dst[n:], offset+n
	}
	return nil
}

// toRegion digests everything first, so that damaged data never reaches the region.
func (c *inlineContext) toRegion(s *Sequence) (crc uint32, err error) {
	if s.digests {
		crc = crc32.Update(0, castagnoli, s.buffer)
		if s.checks && crc != s.wantCRC {
			return crc, ErrDigest
		}
	}
	sink := s.region.seek(s.regionOffset)
	switch {
	case s.region != nil && s.cipherOp != 0:
		err = c.cipherTo(s, &sink)
	case s.region != nil:
		err = sink.write(s.buffer)
	case s.cipherOp != 0:
		s.cipher.apply(s.cipherOp, s.buffer, s.buffer, 0)
	}
	return crc, err
}

func (c *inlineContext) cipherTo(s *Sequence, sink *cursor) error {
	blockBytes := s.cipher.BlockBytes
	for offset := 0; offset < s.size; {
		src := s.buffer[offset:]
		dst := sink.peek(len(src), true)
		if n := len(dst) &^ (blockBytes - 1); n > 0 {
			s.cipher.apply(s.cipherOp, dst[:n], src[:n], offset)
			sink.skip(n)
			offset += n
			continue
		}
		s.cipher.apply(s.cipherOp, c.block[:blockBytes], src[:blockBytes], offset)
		if err := sink.write(c.block[:blockBytes]); err != nil {
			return err
		}
		offset += blockBytes
	}
	return nil
}
