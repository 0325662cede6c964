package rig

import (
	"bytes"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// longKeepAlive keeps a silent card's controllers alive, and makes a write that waits for its fence time fail.
const longKeepAlive = "fabric: {defaults: {keep_alive_timeout: 1m, admin_timeout: 1m, command_timeout: 1m}}"

// Card is a daemon with an exclusive volume, which it reaches through two relays, and a host.
type Card struct {
	*Daemon
	Relays [2]*Relay

	spec   *npidv1.VolumeSpec
	device *npidv1.Device
	disk   *host.Disk
}

// StartCard prepares to attach a volume of the subsystem at address.
func StartCard(t testing.TB, address, subNQN, volumeID string) *Card {
	t.Helper()
	c := &Card{Relays: [2]*Relay{StartRelay(t, address), StartRelay(t, address)}}
	c.Daemon = StartDaemon(t, Options{Supervised: true, Config: longKeepAlive})
	c.device = c.CreateDevice(t, Function(0))
	c.spec = &npidv1.VolumeSpec{
		Id: volumeID, Exclusive: new(true),
		Connection: &npidv1.Connection{Subnqn: subNQN, Paths: []string{c.Relays[0].Address, c.Relays[1].Address}},
	}
	return c
}

// Open attaches the volume, and connects the host.
func (c *Card) Open(t testing.TB) {
	t.Helper()
	c.Attach(t, c.device, c.spec)
	c.disk = OpenDisk(t, c.device.GetPath())
}

// BlockOf is 4 KiB of one byte.
func BlockOf(fill byte) []byte { return bytes.Repeat([]byte{fill}, 4096) }

// StrandWrite returns once a write of the first block is held in a relay.
func (c *Card) StrandWrite(t testing.TB, fill byte) (in *Relay, result <-chan error) {
	t.Helper()
	Eventually(t, "both paths", func() bool {
		return !slices.ContainsFunc(c.Describe(t, c.spec.GetId()).GetPaths(), func(p *npidv1.Path) bool {
			return p.GetState() != npidv1.PathState_PATH_STATE_LIVE
		})
	})
	must(t, c.disk.WriteAt(Context(t), BlockOf(0), 0))
	c.Relays[0].Hold()
	c.Relays[1].Hold()
	ctx, done := Context(t), make(chan error, 1)
	go func() { done <- c.disk.WriteAt(ctx, BlockOf(fill), 0) }()
	at := -1
	Eventually(t, "the write to be sent", func() bool {
		at = slices.IndexFunc(c.Relays[:], func(r *Relay) bool { return r.Holds(BlockOf(fill)) })
		return at >= 0
	})
	c.Relays[1-at].Deliver()
	return c.Relays[at], done
}

// outlasts writes the first block, has deliver send an older write of it, and checks that the newer one stays.
func (c *Card) outlasts(t testing.TB, deliver func()) {
	t.Helper()
	must(t, c.disk.WriteAt(Context(t), BlockOf('n'), 0))
	deliver()
	found := BlockOf(0)
	for range 20 { // Nobody is told when a dead connection's write has run.
		time.Sleep(10 * time.Millisecond)
		if must(t, c.disk.ReadAt(Context(t), found, 0)); !bytes.Equal(found, BlockOf('n')) {
			t.Fatalf("an old write has landed: the block starts with %q", found[:4])
		}
	}
}

// CheckExclusive shows that a target stops the old writes of a cut path, a killed process and a frozen card.
func CheckExclusive(t *testing.T, address, subNQN, volumeID string) {
	a, b := StartCard(t, address, subNQN, volumeID), StartCard(t, address, subNQN, volumeID)
	a.Open(t)
	for _, interrupt := range []func(*Relay){(*Relay).Cut, func(*Relay) { a.Crash(t) }} {
		relay, written := a.StrandWrite(t, 'o')
		interrupt(relay)
		must(t, <-written)
		a.outlasts(t, relay.Deliver)
	}

	_, err := b.Control.AttachVolume(Context(t), &npidv1.AttachVolumeRequest{Device: b.device.GetName(), Volume: b.spec})
	if name := a.Describe(t, volumeID).GetCard(); err == nil || name == "" || !strings.Contains(err.Error(), name) {
		t.Fatalf("a second attach gave %v, which does not name the holder, %q", err, name)
	}
	relay, written := a.StrandWrite(t, 'o')
	frozen := a.Child()
	must(t, syscall.Kill(frozen, syscall.SIGSTOP))
	thaw := func() { _ = syscall.Kill(frozen, syscall.SIGCONT) }
	defer thaw()
	b.spec.TakeOver = true
	b.Open(t)
	b.outlasts(t, func() {
		relay.Deliver()
		thaw()
		if err := <-written; err == nil || !strings.Contains(err.Error(), "reservation conflict") {
			t.Errorf("the frozen card's write gave %v", err)
		}
	})
	Eventually(t, "the first card to have lost", func() bool {
		return a.Describe(t, volumeID).GetState() == npidv1.VolumeState_VOLUME_STATE_LOST
	})
	a.Detach(t, volumeID)
	must(t, b.disk.WriteAt(Context(t), BlockOf('n'), 0))
}
