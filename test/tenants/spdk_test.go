//go:build spdk

package tenants

import (
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

var spdkTree = flag.String("spdk", os.Getenv("SPDK_DIR"), "a built SPDK tree")

const spdkNQN = "nqn.2026-01.io.npid:tenants"

// startSPDK serves one namespace for each id, as Malloc0 and so on. It returns the address, and a way to call RPCs.
func startSPDK(t *testing.T, ids []string) (address string, rpc func(...string)) {
	if *spdkTree == "" {
		t.Fatal("name a built SPDK tree with -spdk or SPDK_DIR")
	}
	socket := filepath.Join(rig.Folder(t), "spdk.sock")
	target := exec.Command(filepath.Join(*spdkTree, "build/bin/nvmf_tgt"), "--no-huge", "--no-pci", "-s", "1024", "-r", socket)
	must(t, target.Start())
	t.Cleanup(func() {
		_ = target.Process.Kill()
		_ = target.Wait()
	})
	rpc = func(args ...string) {
		rig.Output(t, exec.Command(filepath.Join(*spdkTree, "scripts/rpc.py"), append([]string{"-s", socket}, args...)...))
	}
	rig.Eventually(t, "SPDK to start", func() bool {
		_, err := os.Stat(socket)
		return err == nil
	})
	address = rig.FreeAddress(t)
	ip, port, _ := net.SplitHostPort(address)
	rpc("framework_wait_init")
	rpc("nvmf_create_transport", "-t", "tcp")
	rpc("nvmf_create_subsystem", spdkNQN, "-a")
	for i, id := range ids {
		rpc("bdev_malloc_create", "-b", fmt.Sprint("Malloc", i), "-u", id, "8", "4096")
		rpc("nvmf_subsystem_add_ns", spdkNQN, fmt.Sprint("Malloc", i))
	}
	rpc("nvmf_subsystem_add_listener", spdkNQN, "-t", "tcp", "-a", ip, "-s", port)
	return address, rpc
}

// latencies reads at depth 1 for a while, and returns the times in order of size.
func (n *tenant) latencies(t *testing.T, span time.Duration) (took []time.Duration) {
	queue, err := n.NewQueue(t.Context(), 2)
	must(t, err)
	command, data := n.command(nvme.OpRead, 4096)
	for end := time.Now().Add(span); time.Now().Before(end); {
		start := time.Now()
		completion, err := queue.Do(t.Context(), command, data)
		must(t, err)
		must(t, completion.Status().Err())
		took = append(took, time.Since(start))
	}
	slices.Sort(took)
	return took
}

func TestNeighbourOfAVolumeThatSPDKLimits(t *testing.T) {
	ids := []string{uuid.NewString(), uuid.NewString()}
	address, rpc := startSPDK(t, ids)
	rpc("bdev_set_qos_limit", "Malloc0", "--rw-ios-per-sec", "1000")
	t.Run("this tree", func(t *testing.T) {
		// Behind even one queue of the limited volume's reads, a read would take 128 ms.
		if alone, beside := measureNeighbour(t, "", address, ids); beside > alone+20*time.Millisecond {
			t.Errorf("the median rose from %v to %v", alone, beside)
		}
	})
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) { measureNeighbour(t, release, address, ids) }) // to compare
}

// measureNeighbour returns the second volume's median latency, alone and while the first has 1,020 reads queued.
func measureNeighbour(t *testing.T, release rig.Release, address string, ids []string) (alone, beside time.Duration) {
	d := rig.StartDaemon(t, rig.Options{Release: release})
	var tenants []*tenant
	for i, id := range ids {
		volume := rig.Volume(id)
		volume.Connection = &npidv1.Connection{Subnqn: spdkNQN, Paths: []string{address}}
		tenants = append(tenants, newTenant(t, d, i, volume))
	}
	limited, neighbour := tenants[0], tenants[1]
	median := func(when string) time.Duration {
		took := neighbour.latencies(t, 3*time.Second)
		t.Logf("%s: %d reads, median %v, 99th percentile %v, longest %v", when, len(took), took[len(took)/2], took[len(took)*99/100], took[len(took)-1])
		return took[len(took)/2]
	}
	alone = median("alone")

	const queues, depth = 4, 256
	command, data := limited.command(nvme.OpRead, 4096)
	for range queues {
		queue := limited.fill(t, depth, nvme.OpRead, 4096)
		stopped := make(chan struct{})
		t.Cleanup(func() { <-stopped })
		go func() {
			defer close(stopped)
			for queue.Wait(t.Context()) == nil && t.Context().Err() == nil {
				_, _ = queue.Poll(func(int, nvme.Completion) { queue.Submit(&command, data, 0) }) // Wait reports a failure.
				queue.Ring()
			}
		}()
	}
	return alone, median("beside the limited volume")
}
