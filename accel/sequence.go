package accel

import (
	"errors"
	"slices"

	"github.com/npid-project/npid/internal/list"
)

// Ways in which a sequence can fail, besides ErrUnmapped and ErrFault.
var (
	ErrAborted = errors.New("sequence aborted")
	ErrDigest  = errors.New("CRC-32C mismatch")
)

// Op is the operation of one step.
type Op uint8

// The operations. A sequence has at most one copy, one compression step, one cipher step and one CRC, appended in that order.
const (
	OpCopy Op = iota + 1
	OpEncrypt
	OpDecrypt
	OpCRC32C
	OpCompress   // only beside OpEncrypt
	OpDecompress // only beside OpDecrypt
)

func (op Op) String() string {
	return [...]string{"none", "copy", "encrypt", "decrypt", "crc32c", "compress", "decompress"}[op]
}

// Sequence is the chain of steps of one I/O. Embed it and reuse it: nothing here allocates.
type Sequence struct {
	channel *Channel
	region  *Region
	buffer  []byte
	done    func(error) // set from Finish until it is called
	cipher  Cipher

	node list.Node[Sequence] // among the channel's finished
	err  error

	size         int
	regionOffset int
	crc          uint32
	wantCRC      uint32

	steps      [4]Op
	count      uint8
	cipherOp   Op
	inFlight   stages // what the driver has been given, and has not completed
	after      stages // what software runs once the driver is done
	compresses bool   // or decompresses
	digests    bool
	checks     bool
	reversed   bool
	aborted    bool
}

// Begin empties the sequence, to move size bytes on the given channel.
func (s *Sequence) Begin(channel *Channel, size int) {
	s.mustBeIdle()
	*s = Sequence{channel: channel, size: size}
}

// BeginSlice makes s the steps of whole so far, over size of its bytes from
// offset on. With a cipher step both are whole blocks. whole stays as it is,
// so a device can run it in chunks, and again after a failure.
func (s *Sequence) BeginSlice(whole *Sequence, offset, size int) {
	s.mustBeIdle()
	if whole.reversed || whole.digests || offset < 0 || size < 0 || offset+size > whole.size {
		panic("accel: slice of a reversed or digested sequence, or out of its range")
	}
	*s = *whole
	s.buffer, s.done, s.size = nil, nil, size
	s.node, s.err, s.inFlight, s.after = list.Node[Sequence]{}, nil, 0, 0
	s.regionOffset += offset
	if s.cipherOp != 0 {
		if (offset|size)&(s.cipher.BlockBytes-1) != 0 {
			panic("accel: slice cuts a cipher block")
		}
		s.cipher.First = s.cipher.tweakAt(offset)
	}
}

// AppendCopy adds the copy between region and a placeholder. region must stay
// in place until the sequence and its slices are complete.
func (s *Sequence) AppendCopy(region *Region) {
	s.append(OpCopy, s.count == 0)
	s.region = region
}

// AppendEncrypt adds an encryption.
func (s *Sequence) AppendEncrypt(c *Cipher) { s.appendCipher(OpEncrypt, c) }

// AppendDecrypt adds a decryption.
func (s *Sequence) AppendDecrypt(c *Cipher) { s.appendCipher(OpDecrypt, c) }

func (s *Sequence) appendCipher(op Op, c *Cipher) {
	if s.size&(c.BlockBytes-1) != 0 {
		panic("accel: cipher step over part of a block")
	}
	s.append(op, s.cipherOp == 0 && !s.digests)
	s.cipherOp, s.cipher = op, *c
}

// AppendCRC32C adds a digest of the bound buffer. CRC32C returns it afterwards.
func (s *Sequence) AppendCRC32C() {
	s.append(OpCRC32C, !s.digests)
	s.digests = true
}

// AppendCheckCRC32C adds a digest that must equal want. If it does not, the
// sequence fails with ErrDigest, and no later step runs.
func (s *Sequence) AppendCheckCRC32C(want uint32) {
	s.AppendCRC32C()
	s.checks, s.wantCRC = true, want
}

func (s *Sequence) append(op Op, inOrder bool) {
	if !inOrder || s.reversed || s.done != nil {
		panic("accel: " + op.String() + " appended out of order")
	}
	s.steps[s.count] = op
	s.count++
}

// Reverse turns the chain round, so that data flows from the bound buffer to the region.
func (s *Sequence) Reverse() {
	s.mustBeIdle()
	slices.Reverse(s.steps[:s.count])
	s.reversed = !s.reversed
}

// Bind puts memory of our own behind the last placeholder. A reversed sequence
// only reads it. A sequence with no copy works in place there.
func (s *Sequence) Bind(buffer []byte) {
	s.mustBeIdle()
	if len(buffer) != s.size {
		panic("accel: bound buffer is not the size of the sequence")
	}
	s.buffer = buffer
}

// Finish runs the sequence, and calls done once on the channel's goroutine:
// either before it returns, or from a later Poll.
func (s *Sequence) Finish(done func(error)) {
	s.mustBeIdle()
	switch {
	case s.aborted:
		done(ErrAborted)
	case len(s.buffer) != s.size:
		panic("accel: sequence finished with its placeholder unbound")
	default:
		s.done = done
		s.channel.submit(s)
	}
}

// Abort makes a later Finish fail with ErrAborted and touch no memory. So do
// slices taken from now on. What a driver already holds runs to its end.
func (s *Sequence) Abort() { s.aborted = true }

// BegunOn reports whether the sequence belongs to channel.
func (s *Sequence) BegunOn(channel *Channel) bool { return s.channel == channel }

// Size is the number of bytes that the sequence moves.
func (s *Sequence) Size() int { return s.size }

// CRC32C is the digest, once the sequence is complete.
func (s *Sequence) CRC32C() uint32 { return s.crc }

func (s *Sequence) mustBeIdle() {
	if s.done != nil {
		panic("accel: sequence changed while its driver holds it")
	}
}
