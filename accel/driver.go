package accel

// Driver is a way to run sequences: on the caller's core, or on an engine.
// Package acceltest checks that one keeps this contract.
type Driver interface {
	// Name is how operators and metrics call the driver.
	Name() string
	// Open returns the driver's state for one channel. The driver calls wake,
	// from any goroutine, when Poll has completions to deliver.
	Open(wake func()) (Context, error)
}

// PartialDriver is a Driver that lacks some operations. The channel runs those
// in software, before or after the driver's, and leaves them out of Steps.
//
// A cipher step reads or writes the region itself, so the copy beside it goes
// wherever the cipher goes. OpCopy decides only for a sequence with no cipher.
type PartialDriver interface {
	Driver
	Supports(op Op) bool
}

// Context is a driver's state for one channel. Only that channel's goroutine calls it.
//
// The callbacks of sequences completed in Poll or Drain wait until that method
// has returned, so neither is re-entered.
type Context interface {
	// Submit takes a sequence, however many it holds already. The context calls
	// its Complete method, from Submit or from a later Poll or Drain, in any order.
	Submit(s *Sequence)
	// Poll completes the sequences that have run, and returns how many.
	Poll() int
	// Drain returns once every submitted sequence is complete, or will be by the next Poll.
	Drain()
	// Close releases a context that holds no sequence. It does not call wake afterwards.
	Close()
}

// stages is a set of the two passes that a sequence can be split into.
type stages uint8

const (
	moveStage   stages = 1 << iota // the copy, compression and the cipher
	digestStage                    // the CRC
)

func (s *Sequence) stages() (all stages) {
	if s.moveOp() != 0 {
		all = moveStage
	}
	if s.digests {
		all |= digestStage
	}
	return all
}

// moveOp is the operation that does the move stage, if there is one.
func (s *Sequence) moveOp() Op {
	if s.cipherOp == 0 && s.region != nil {
		return OpCopy
	}
	return s.cipherOp
}

func (s *Sequence) stepsOf(some stages) []Op {
	steps := s.steps[:s.count]
	if some == s.stages() {
		return steps
	}
	move, digest := steps[:len(steps)-1], steps[len(steps)-1:]
	if s.reversed {
		digest, move = steps[:1], steps[1:]
	}
	if some == moveStage {
		return move
	}
	return digest
}

// Steps lists the operations in the order in which they run. While a driver
// holds the sequence, they are those that it must run.
func (s *Sequence) Steps() []Op {
	if s.inFlight == 0 {
		return s.steps[:s.count]
	}
	return s.stepsOf(s.inFlight)
}

// Reversed reports whether data flows from the bound buffer to the region.
func (s *Sequence) Reversed() bool { return s.reversed }

// Region returns the far end of the copy step, and where in it the sequence starts.
func (s *Sequence) Region() (region *Region, offset int) { return s.region, s.regionOffset }

// Buffer returns the bound buffer.
func (s *Sequence) Buffer() []byte { return s.buffer }

// Cipher returns the parameters of the encrypt or decrypt step.
func (s *Sequence) Cipher() *Cipher { return &s.cipher }

// WantCRC32C returns the value that the digest must have, if there is one.
func (s *Sequence) WantCRC32C() (want uint32, checked bool) { return s.wantCRC, s.checks }

// Complete hands the sequence back from its driver, with its digest if the driver ran that step.
func (s *Sequence) Complete(crc uint32, err error) {
	if s.inFlight == 0 {
		panic("accel: sequence completed twice")
	}
	if s.inFlight&digestStage != 0 {
		s.crc = crc
	}
	s.inFlight = 0
	s.channel.complete(s, err)
}
