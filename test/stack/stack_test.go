package stack

import (
	"bytes"
	"context"
	"slices"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const (
	nsid       = 2
	blockBytes = 4096
)

// The target takes the first size in a capsule, and asks for the second.
var sizes = []int{4 << 10, 128 << 10}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// stack is a host, attached over vfio-user to an encrypted volume on a target.
type stack struct {
	poller *poller.Poller
	queue  *host.Queue
	buffer host.Buffer
}

func newStack(t *testing.T, driver accel.Driver) *stack {
	t.Helper()
	ctx := t.Context()
	far, err := target.Start(target.Config{Namespaces: []target.Namespace{{Bytes: 1 << 20, BlockBytes: blockBytes}}})
	must(t, err)
	t.Cleanup(func() { must(t, far.Close()) })
	s := new(stack)
	s.poller, err = poller.Start(poller.Config{Driver: driver})
	must(t, err)
	t.Cleanup(s.poller.Stop)
	pollers := []*poller.Poller{s.poller}

	fabric := remote.NewFabric(remote.Config{Pollers: pollers})
	t.Cleanup(fabric.Close)
	id := far.Namespaces[0].UUID
	volume, err := fabric.Attach(ctx, remote.Spec{ID: id, HostNQN: "nqn.2026-12.test:host", Discovery: []remote.Endpoint{{Address: far.Address()}}})
	must(t, err)
	key, err := crypto.NewKey(bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32))
	must(t, err)
	encrypted, err := crypto.NewDevice(volume, key, crypto.Plain64)
	must(t, err)
	t.Cleanup(func() { must(t, encrypted.Close(context.Background())) })

	drive := hosttest.Start(t, hosttest.Config{Pollers: pollers})
	must(t, drive.Subsystem.AddNamespace(nsid, id, encrypted))
	t.Cleanup(func() { must(t, drive.Subsystem.RemoveNamespace(nsid)) })
	controller, err := host.Open(ctx, drive.Path, host.Options{})
	must(t, err)
	t.Cleanup(controller.Abandon)
	s.queue, err = controller.NewQueue(ctx, 1)
	must(t, err)
	s.buffer, err = controller.Alloc(slices.Max(sizes))
	must(t, err)
	return s
}

func (s *stack) transfer(t *testing.T, opcode uint8, size int) {
	command := nvme.Command{Opcode: opcode, NSID: nsid}
	command.SetRange(3, uint32(size/blockBytes))
	completion, err := s.queue.Do(context.Background(), command, s.buffer.Slice(0, size))
	if err != nil || completion.Status() != nvme.Success {
		t.Fatal(err, completion.Status())
	}
}
