//go:build system || spdk

package tenants

import (
	"os"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m)) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// tenant is a host with one device and one volume.
type tenant struct {
	*host.Controller
	namespace *host.Namespace
	buffer    host.Buffer
}

func newTenant(t *testing.T, d *rig.Daemon, number int, volume *npidv1.VolumeSpec) *tenant {
	t.Helper()
	device := d.CreateDevice(t, rig.Function(number))
	d.Attach(t, device, volume)
	controller, err := host.Open(t.Context(), device.GetPath(), host.Options{})
	must(t, err)
	t.Cleanup(controller.Abandon)
	n := &tenant{Controller: controller}
	n.namespace, err = controller.Namespace(t.Context(), 1)
	must(t, err)
	n.buffer, err = controller.Alloc(controller.MaxTransferBytes())
	must(t, err)
	clear(n.buffer.Bytes) // Its pages are then the host's, and not the daemon's.
	return n
}

func (n *tenant) command(opcode uint8, bytes int) (nvme.Command, host.Buffer) {
	return n.namespace.Command(opcode, 0, bytes/n.namespace.BlockBytes), n.buffer.Slice(0, bytes)
}

// fill creates a queue, and fills it with commands.
func (n *tenant) fill(t *testing.T, depth int, opcode uint8, bytes int) *host.Queue {
	t.Helper()
	queue, err := n.NewQueue(t.Context(), min(depth, n.MaxDepth()))
	must(t, err)
	for command, data := n.command(opcode, bytes); !queue.Full(); {
		queue.Submit(&command, data, 0)
	}
	queue.Ring()
	return queue
}
