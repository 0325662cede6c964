package model

import (
	"context"
	"time"
)

// lock takes the lock of a device's name or a volume's id, which need not exist.
func (m *Model) lock(ctx context.Context, key any) (unlock func(), err error) {
	for {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		m.mu.Lock()
		if m.ctx.Err() != nil {
			m.mu.Unlock()
			return nil, ErrClosing
		}
		released, taken := m.locks[key]
		if !taken {
			released = make(chan struct{})
			m.locks[key] = released
			m.busy.Add(1)
			m.mu.Unlock()
			return func() {
				m.mu.Lock()
				delete(m.locks, key)
				m.mu.Unlock()
				close(released)
				m.busy.Done()
			}, nil
		}
		m.mu.Unlock()
		if err := m.await(ctx, released); err != nil {
			return nil, err
		}
	}
}

func (m *Model) await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-m.ctx.Done():
		return ErrClosing
	case <-ctx.Done():
		return ctx.Err()
	}
}

// sleep returns false if the model closes first.
func (m *Model) sleep(duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-m.ctx.Done():
		return false
	}
}
