package remote

import (
	"context"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// relay passes connections on to a target, and counts how the host ends them.
type relay struct {
	net.Listener
	finished, reset atomic.Int32
}

func startRelay(t *testing.T, target string) *relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	r := &relay{Listener: listener}
	go func() {
		for host, err := r.Accept(); err == nil; host, err = r.Accept() {
			go r.pass(host, target)
		}
	}()
	return r
}

func (r *relay) pass(host net.Conn, address string) {
	defer host.Close()
	target, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer target.Close()
	go func() { _, _ = io.Copy(host, target) }()
	if _, err := io.Copy(target, host); err == nil {
		r.finished.Add(1)
	} else {
		r.reset.Add(1)
	}
}

func TestConnectionsEndInOrderOnlyOnADetach(t *testing.T) {
	const discovery, admin, queues = 1, 1, 2
	for name, c := range map[string]struct {
		end             func(*Fabric, *Volume)
		finished, reset int32
	}{
		"detach": {func(_ *Fabric, v *Volume) { _ = v.Close(context.Background()) }, discovery + admin + queues, 0},
		"exit":   {func(f *Fabric, _ *Volume) { f.Close() }, discovery, admin + queues},
	} {
		t.Run(name, func(t *testing.T) {
			r := startRelay(t, startTarget(t, targetConfig(1)).Address())
			f := startFabric(t, Config{}, patient)
			f.dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, network, r.Addr().String())
			}
			v, err := f.Attach(t.Context(), Spec{ID: volumeID(1), HostNQN: hostNQN, Discovery: []Endpoint{{Address: r.Addr().String()}}})
			must(t, err)
			must(t, newClient(v, 0).do(bdev.OpWrite, 0, make([]byte, 4096)))
			c.end(f, v)
			eventually(t, "the connections to end", func() bool { return r.finished.Load()+r.reset.Load() >= c.finished+c.reset })
			if r.finished.Load() != c.finished || r.reset.Load() != c.reset {
				t.Errorf("%d connections ended with FIN, and %d with a reset", r.finished.Load(), r.reset.Load())
			}
		})
	}
}

func TestDetachShutsEveryControllerDown(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.maxQueues = 1
		p.list(logEntry(subNQN, p.address))
		w.attach(discoverySpec(p)).close()
		w.run(slack)
		running := func(c *simController) bool { return c.config&nvme.CCShutdownNormal == 0 || c.admin.open() }
		if len(p.controllers) != 3 || slices.ContainsFunc(p.controllers, running) {
			t.Errorf("of %d controllers, number %d was not shut down", len(p.controllers), slices.IndexFunc(p.controllers, running))
		}
	})
}
