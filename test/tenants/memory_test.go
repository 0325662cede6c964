//go:build system

package tenants

import (
	"cmp"
	"flag"
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

var (
	tenantCount = flag.Int("tenants", 64, "tenants whose target stops, up to 64")
	queueCount  = flag.Int("queues", 2, "full queues of each")
	cgroup      = flag.String("cgroup", "", "run the daemon in the cgroup `DIR`, whose memory limit is 256 MiB")
)

const memoryLimit = 256 << 20

// startFreezer relays connections to a target, until frozen is set. Then it stops reading, as a stopped process does.
func startFreezer(t *testing.T, target string, frozen *atomic.Bool) (address string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	pass := func(to, from net.Conn) {
		defer to.Close()
		for buffer := make([]byte, 16<<10); ; {
			n, err := from.Read(buffer)
			if frozen.Load() {
				<-t.Context().Done()
				return
			}
			if _, writeErr := to.Write(buffer[:n]); err != nil || writeErr != nil {
				return
			}
		}
	}
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			if far, err := net.Dial("tcp", target); err == nil {
				go pass(far, near)
				go pass(near, far)
			}
		}
	}()
	return listener.Addr().String()
}

func startTarget(t *testing.T, volumes, inCapsuleBytes int) *target.Target {
	namespaces := make([]target.Namespace, volumes)
	for i := range namespaces {
		namespaces[i] = target.Namespace{Bytes: 1 << 20, UUID: uuid.New()}
	}
	server, err := target.Start(target.Config{Namespaces: namespaces, InCapsuleBytes: inCapsuleBytes})
	must(t, err)
	t.Cleanup(func() { must(t, server.Close()) })
	return server
}

func peakResidentBytes(t *testing.T, pid int) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	must(t, err)
	kibibytes, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	must(t, err)
	return kibibytes << 10
}

// limitMemory returns a command for the daemon's shell.
func limitMemory(t *testing.T) string {
	if *cgroup == "" {
		return fmt.Sprint("export GOMEMLIMIT=", memoryLimit/100*60) // as the daemon sets it in such a cgroup
	}
	t.Setenv("CGROUP", *cgroup)
	return `echo $$ >"$CGROUP/cgroup.procs"`
}

// Each tenant has its own host NQN and two paths. Their target stops, they fill their queues with the largest
// writes or Compares, and then they reset their controllers.
func TestMemoryBesideTenantsWhoseTargetStops(t *testing.T) {
	for name, c := range map[string]struct {
		opcode         uint8
		inCapsuleBytes int
	}{
		"writes that wait for R2T":  {nvme.OpWrite, 0},
		"writes that fill a socket": {nvme.OpWrite, 16 << 10},
		"Compares":                  {nvme.OpCompare, 0},
	} {
		t.Run(name, func(t *testing.T) {
			server, other := startTarget(t, *tenantCount, c.inCapsuleBytes), startTarget(t, 1, 0)
			d := rig.StartDaemon(t, rig.Options{
				Pollers: 2, Shell: limitMemory(t),
				Config: "drain_timeout: 100ms\nvolumes: {multipath: round-robin}\nfabric: {defaults: {keep_alive_timeout: 2m}}\n",
			})
			add := func(server *target.Target, number int, paths ...string) *tenant {
				volume := rig.Volume(server.Namespaces[number%len(server.Namespaces)].UUID.String())
				volume.Connection = &npidv1.Connection{Subnqn: server.NQN(), Hostnqn: fmt.Sprint("nqn.2026-01.test:", number), Paths: paths}
				return newTenant(t, d, number, volume)
			}
			var frozen atomic.Bool
			paths := []string{startFreezer(t, server.Address(), &frozen), startFreezer(t, server.Address(), &frozen)}
			healthy, stuck := add(other, *tenantCount, other.Address()), make([]*tenant, *tenantCount)
			for i := range stuck {
				stuck[i] = add(server, i, paths...)
			}
			before := peakResidentBytes(t, d.PID())

			frozen.Store(true)
			for _, n := range stuck {
				for range min(*queueCount, n.MaxQueues()) {
					n.fill(t, 1024, c.opcode, cmp.Or(c.inCapsuleBytes, len(n.buffer.Bytes)))
				}
			}
			queue, err := healthy.NewQueue(t.Context(), 2)
			must(t, err)
			loaded := healthy.writeAndRead(t, queue)
			for _, n := range stuck {
				must(t, n.Disable(t.Context()))
			}
			healthy.writeAndRead(t, queue)
			peak := peakResidentBytes(t, d.PID())
			t.Logf("peak resident memory went from %d to %d MiB; a healthy write and read took %v", before>>20, peak>>20, loaded)
			if peak > memoryLimit {
				t.Errorf("that is over %d MiB", memoryLimit>>20)
			}
		})
	}
}

// writeAndRead returns the mean time of a pair of the largest commands.
func (n *tenant) writeAndRead(t *testing.T, queue *host.Queue) time.Duration {
	const pairs = 50
	start := time.Now()
	for range pairs {
		for _, opcode := range []uint8{nvme.OpWrite, nvme.OpRead} {
			command, data := n.command(opcode, len(n.buffer.Bytes))
			completion, err := queue.Do(t.Context(), command, data)
			must(t, err)
			must(t, completion.Status().Err())
		}
	}
	return time.Since(start) / pairs
}
