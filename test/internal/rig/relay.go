package rig

import (
	"bytes"
	"io"
	"net"
	"sync"
	"testing"
)

// Relay is a path to a target, on which what a card sends can be delayed.
type Relay struct {
	Address string

	mu    sync.Mutex
	links []*relayLink
}

// relayLink is one connection. Relay.mu guards it.
type relayLink struct {
	card, target net.Conn
	holding      bool
	held         []byte
}

// StartRelay forwards connections until the test ends.
func StartRelay(t testing.TB, target string) *Relay {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	r := &Relay{Address: listener.Addr().String()}
	t.Cleanup(func() {
		_ = listener.Close()
		r.each(func(l *relayLink) { _, _ = l.card.Close(), l.target.Close() })
	})
	go func() {
		for card, err := listener.Accept(); err == nil; card, err = listener.Accept() {
			go r.forward(card, target)
		}
	}()
	return r
}

func (r *Relay) forward(card net.Conn, address string) {
	defer card.Close()
	target, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	l := &relayLink{card: card, target: target}
	r.mu.Lock()
	r.links = append(r.links, l)
	r.mu.Unlock()
	go func() {
		_, _ = io.Copy(card, target)
		_ = card.Close()
	}()
	for buffer := make([]byte, 64<<10); err == nil; {
		var n int
		n, err = card.Read(buffer)
		r.mu.Lock()
		if l.holding {
			l.held = append(l.held, buffer[:n]...)
		} else if _, failed := target.Write(buffer[:n]); failed != nil || err != nil {
			_ = target.Close()
		}
		r.mu.Unlock()
	}
}

func (r *Relay) each(do func(*relayLink)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range r.links {
		do(l)
	}
}

// Hold keeps back what is sent on the present connections, and their end too.
func (r *Relay) Hold() { r.each(func(l *relayLink) { l.holding = true }) }

// Holds reports whether data is among what is kept back.
func (r *Relay) Holds(data []byte) (found bool) {
	r.each(func(l *relayLink) { found = found || bytes.Contains(l.held, data) })
	return found
}

// Cut ends the card's side of the present connections.
func (r *Relay) Cut() { r.each(func(l *relayLink) { _ = l.card.Close() }) }

// Deliver undoes Hold, and sends the target what was kept back.
func (r *Relay) Deliver() {
	r.each(func(l *relayLink) {
		_, _ = l.target.Write(l.held)
		l.holding, l.held = false, nil
	})
}
