package host

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/npid-project/npid/nvme"
)

var errDisabled = errors.New("the controller is disabled")

// sharedQueue lets many goroutines use one queue. It has no goroutine of its own: those that wait take turns to
// collect everyone's completions.
type sharedQueue struct {
	queue   *Queue
	room    chan struct{} // holds a token for each outstanding command
	reaping chan struct{} // holds a token while someone collects

	mu      sync.Mutex
	pending map[int]*Pending
	nextTag int
	retired bool
}

func share(q *Queue) *sharedQueue {
	return &sharedQueue{
		queue: q, pending: map[int]*Pending{},
		room: make(chan struct{}, len(q.slots)), reaping: make(chan struct{}, 1),
	}
}

// Pending is a command that has been submitted.
type Pending struct {
	CID uint16

	shared     *sharedQueue
	bounce     Buffer
	data       []byte // where what the controller returns should go
	patient    bool
	done       chan struct{}
	completion nvme.Completion
}

// The low bits of an opcode give the direction of its data.
const (
	opcodeSendsData   = 1 << 0
	opcodeReturnsData = 1 << 1
)

// start submits a command whose data, if any, goes through DMA memory of its own.
func (s *sharedQueue) start(ctx context.Context, command nvme.Command, data []byte) (*Pending, error) {
	if len(data) > maxTransferBytes {
		return nil, fmt.Errorf("a command carries at most %d bytes, not %d", maxTransferBytes, len(data))
	}
	if err := s.reserve(ctx); err != nil {
		return nil, err
	}
	p := &Pending{shared: s, done: make(chan struct{})}
	if len(data) > 0 {
		var err error
		if p.bounce, err = s.queue.controller.Alloc(len(data)); err != nil {
			<-s.room
			return nil, err
		}
	}
	if command.Opcode&opcodeSendsData != 0 {
		copy(p.bounce.Bytes, data)
	}
	if command.Opcode&opcodeReturnsData != 0 {
		p.data = data
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.nextTag++
	s.pending[s.nextTag] = p
	p.CID = s.queue.Submit(&command, p.bounce, s.nextTag)
	s.queue.Ring()
	return p, nil
}

// reserve waits for room. It collects meanwhile, for the commands ahead may have nobody waiting.
func (s *sharedQueue) reserve(ctx context.Context) error {
	for {
		select {
		case s.room <- struct{}{}:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case s.reaping <- struct{}{}:
			if err := s.reap(ctx, func() bool { return s.queue.Full() }); err != nil {
				return err
			}
		}
	}
}

// reap collects one batch if that is still needed, and gives up the caller's turn.
func (s *sharedQueue) reap(ctx context.Context, needed func() bool) error {
	defer func() { <-s.reaping }()
	s.mu.Lock()
	retired, wait, err := s.retired, needed(), s.queue.err
	s.mu.Unlock()
	if retired {
		return errDisabled
	}
	if err != nil || !wait {
		return err
	}
	if err := s.queue.Wait(ctx); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_, err = s.queue.Poll(s.complete)
	return err
}

func (s *sharedQueue) complete(tag int, completion nvme.Completion) {
	p := s.pending[tag]
	delete(s.pending, tag)
	if completion.Status().Code() == nvme.Success {
		copy(p.data, p.bounce.Bytes)
	}
	s.queue.controller.Free(p.bounce)
	p.completion = completion
	close(p.done)
	<-s.room
}

// retire releases the memory of commands that a deletion or reset has ended.
func (s *sharedQueue) retire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retired = true
	for _, p := range s.pending {
		s.queue.controller.Free(p.bounce)
	}
	clear(s.pending)
}

func (s *sharedQueue) do(ctx context.Context, command nvme.Command, data []byte) (nvme.Completion, error) {
	p, err := s.start(ctx, command, data)
	if err != nil {
		return nvme.Completion{}, err
	}
	completion, err := p.Wait(ctx)
	if err != nil {
		s.mu.Lock()
		p.data = nil // The caller has its slice back, whenever the command may complete.
		s.mu.Unlock()
	}
	return completion, err
}

// Done reports whether the completion has been collected, by any Wait on the same queue.
func (p *Pending) Done() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait returns the command's completion. A status other than success is an nvme.StatusError.
func (p *Pending) Wait(ctx context.Context) (nvme.Completion, error) {
	for {
		select {
		case <-p.done:
			return p.completion, p.completion.Status().Err()
		case <-ctx.Done():
			return nvme.Completion{}, ctx.Err()
		case p.shared.reaping <- struct{}{}:
			err := p.shared.reap(ctx, func() bool { return !p.Done() })
			if err != nil && (!p.patient || !errors.Is(err, ErrTimeout)) {
				return nvme.Completion{}, err
			}
		}
	}
}
