package accel

// Driver is a way to run sequences: on the caller's core, or on an engine.
type Driver interface {
	// Name is how operators and metrics call the driver.
	Name() string
	// Open returns the driver's state for one channel. The driver calls wake,
	// from any goroutine, when Poll has completions to deliver.
	Open(wake func()) (Context, error)
}

// Context is a driver's state for one channel. Only that channel's goroutine calls it.
type Context interface {
	// Submit takes a whole sequence. The context calls its Complete method,
	// from Submit or from a later Poll.
	Submit(s *Sequence)
	// Poll completes the sequences that have run, and returns how many.
	Poll() int
	// Drain returns once no submitted sequence will touch memory again. It completes none.
	Drain()
	// Close releases a context that holds no sequence.
	Close()
}

// Steps lists the operations in the order in which they run.
func (s *Sequence) Steps() []Op { return s.steps[:s.count] }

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

// Complete hands the sequence back from its driver, with its digest if it has that step.
func (s *Sequence) Complete(crc uint32, err error) {
	done := s.done
	if done == nil {
		panic("accel: sequence completed twice")
	}
	s.done, s.crc = nil, crc
	s.channel.pending--
	done(err)
}
