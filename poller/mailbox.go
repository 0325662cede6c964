package poller

import (
	"sync"
	"sync/atomic"
)

// Post has the poller run message, after those posted earlier. Once the poller
// has stopped, messages run on the goroutines that post them, one at a time,
// so that shutting down in any order hangs nothing.
func (p *Poller) Post(message func()) {
	p.mailbox.post(message)
	p.wake()
}

// Call is Post that waits for message to return. No poller may use it.
func (p *Poller) Call(message func()) {
	done := make(chan struct{})
	p.Post(func() {
		message()
		close(done)
	})
	<-done
}

type mailbox struct {
	full atomic.Bool // lets a turn skip the lock

	mu       sync.Mutex
	messages []func()
	closed   bool
	draining bool

	spare []func()
}

func (m *mailbox) post(message func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.messages = append(m.messages, message)
	m.full.Store(true)
	if m.closed {
		m.drainLocked()
	}
}

func (m *mailbox) deliver() int {
	if !m.full.Load() {
		return 0
	}
	m.mu.Lock()
	batch := m.messages
	m.messages = m.spare[:0]
	m.full.Store(false)
	m.mu.Unlock()

	for _, message := range batch {
		message()
	}
	clear(batch)
	m.spare = batch
	return len(batch)
}

func (m *mailbox) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = true
	m.drainLocked()
}

func (m *mailbox) drainLocked() {
	if m.draining {
		return
	}
	m.draining = true
	for len(m.messages) > 0 {
		m.mu.Unlock()
		m.deliver()
		m.mu.Lock()
	}
	m.draining = false
}
