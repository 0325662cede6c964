package linkwatch

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"
)

var loopback = netip.MustParseAddr("127.0.0.1")

// results collects what one watch reports.
type results chan error

func watchWay(t *testing.T, from Binding, target netip.Addr) results {
	t.Helper()
	w, err := New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(w.Close)
	v := make(results, 64)
	w.Watch(from, target, func(err error) { v <- err })
	return v
}

// expect takes the next report: down for that reason or, with none, up.
func (v results) expect(t *testing.T, reason string) {
	t.Helper()
	select {
	case err := <-v:
		if reason == "" && err != nil {
			t.Fatalf("got %v, want reachable", err)
		}
		if reason != "" && (!errors.Is(err, ErrDown) || !strings.Contains(err.Error(), reason)) {
			t.Fatalf("got %v, want %q", err, reason)
		}
	case <-time.After(30 * time.Second):
		t.Fatalf("no report; want %q", reason)
	}
}

func TestLoopbackIsReachable(t *testing.T) {
	for _, from := range []Binding{{}, {Interface: "lo"}, {Source: netip.MustParseAddr("127.0.0.2")}} {
		if err := from.Reach(loopback); err != nil {
			t.Errorf("%+v: %v", from, err)
		}
	}
}

func TestWatchReportsAWayThatIsAlreadyDown(t *testing.T) {
	watchWay(t, Binding{Interface: "npid-absent"}, loopback).expect(t, "no interface npid-absent")
}

func TestDialUsesTheBinding(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	from := Binding{Source: netip.MustParseAddr("127.0.0.2")}
	conn, err := from.DialContext(t.Context(), "tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if !strings.HasPrefix(conn.LocalAddr().String(), "127.0.0.2:") {
		t.Errorf("connected from %s", conn.LocalAddr())
	}
	_, err = Binding{Interface: "npid-absent"}.DialContext(t.Context(), "tcp", listener.Addr().String())
	if err == nil || !strings.Contains(err.Error(), "npid-absent") {
		t.Errorf("dial from a missing interface: %v", err)
	}
}
