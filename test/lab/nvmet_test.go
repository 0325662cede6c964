//go:build lab

package lab

import (
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/google/uuid"

	"github.com/npid-project/npid/test/internal/rig"
)

const (
	hostNQN   = "nqn.2026-12.test:host"
	nvmetRoot = "/sys/kernel/config/nvmet"
)

// The tests share one guest that runs Linux's target, and configure it in turn.
var (
	nvmetGuest *guest
	nvmetPorts [2]int
	bootNvmet  = sync.OnceValue(func() (err error) {
		nvmetGuest, nvmetPorts, err = startNvmetGuest()
		return err
	})
)

func startNvmetGuest() (g *guest, ports [2]int, err error) {
	network := "user,id=net,restrict=on"
	for i := range ports {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, ports, err
		}
		ports[i] = listener.Addr().(*net.TCPAddr).Port
		network += fmt.Sprintf(",hostfwd=tcp:127.0.0.1:%[1]d-:%[1]d", ports[i])
		_ = listener.Close()
	}
	g, err = startGuest(guestOptions{cpus: 1, qemu: []string{"-netdev", network, "-device", "virtio-net-pci,netdev=net,romfile="}})
	return g, ports, err
}

func TestMain(m *testing.M) {
	status := rig.Main(m)
	if nvmetGuest != nil {
		nvmetGuest.stop()
	}
	os.Exit(status)
}

// nvmet is Linux's NVMe/TCP target, with one subsystem.
type nvmet struct {
	*guest
	ports   [2]int
	nqn     string
	volumes []*nvmetVolume
}

type nvmetVolume struct {
	id         string
	nsid       int
	disk       string // the raw disk, in the target's guest
	file       string // behind it
	blockBytes int
}

// newNvmet makes a subsystem and two ports. listen joins them.
func newNvmet(t *testing.T) *nvmet {
	t.Helper()
	must(t, bootNvmet())
	n := prepareNvmet(t, nvmetGuest, nvmetPorts)
	t.Cleanup(func() {
		n.unconfigure(t)
		n.run(t, "losetup -D; rm -f /tmp/disk*")
	})
	return n
}

func prepareNvmet(t *testing.T, g *guest, ports [2]int) *nvmet {
	t.Helper()
	n := &nvmet{guest: g, ports: ports, nqn: "nqn.2026-12.test:nvmet"}
	// The target listens on its guest's loopback, so its discovery log names addresses that are right outside too.
	n.run(t, `[ -e /tmp/prepared ] && exit
		modprobe -a virtio_net loop configfs
		mount -t configfs none /sys/kernel/config
		ip link set eth0 up
		ip address add 10.0.2.15/24 dev eth0
		echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet
		nft 'add table ip lab; add chain ip lab in { type nat hook prerouting priority dstnat; }; add rule ip lab in meta l4proto tcp dnat to 127.0.0.1'
		touch /tmp/prepared`)
	n.configure(t)
	return n
}

// configfs runs a script in nvmet's folder, with $subsystem set.
func (n *nvmet) configfs(t *testing.T, format string, args ...any) string {
	t.Helper()
	return n.run(t, "cd %s; subsystem=subsystems/%s\n%s", nvmetRoot, n.nqn, fmt.Sprintf(format, args...))
}

func (n *nvmet) configure(t *testing.T) {
	t.Helper()
	n.run(t, "modprobe nvmet-tcp")
	n.configfs(t, `mkdir $subsystem
		echo 1 >$subsystem/attr_allow_any_host
		echo 0123456789abcdef >$subsystem/attr_serial
		port() { mkdir ports/$1; cd ports/$1; echo tcp >addr_trtype; echo ipv4 >addr_adrfam; echo 127.0.0.1 >addr_traddr; echo $2 >addr_trsvcid; cd ../..; }
		port 1 %d
		port 2 %d`, n.ports[0], n.ports[1])
	for _, v := range n.volumes {
		n.export(t, v)
	}
}

// unconfigure ends every connection and unloads the target. The disks stay.
func (n *nvmet) unconfigure(t *testing.T) {
	t.Helper()
	n.configfs(t, `shopt -s nullglob
		rm -f ports/*/subsystems/* $subsystem/allowed_hosts/*
		rmdir ports/* $subsystem/namespaces/* $subsystem hosts/*
		cd /
		until modprobe -r nvmet-tcp; do [ $SECONDS -lt 30 ]; sleep 0.2; done`)
}

// listen opens port 1 or 2, and returns its address.
func (n *nvmet) listen(t *testing.T, port int) string {
	t.Helper()
	n.configfs(t, "ln -s $PWD/$subsystem ports/%d/subsystems/", port)
	return fmt.Sprintf("127.0.0.1:%d", n.ports[port-1])
}

func (n *nvmet) addVolume(t *testing.T, blockBytes, mebibytes int) *nvmetVolume {
	t.Helper()
	v := &nvmetVolume{id: uuid.NewString(), nsid: len(n.volumes) + 1, blockBytes: blockBytes}
	v.file = fmt.Sprint("/tmp/disk", v.nsid)
	v.disk = n.run(t, "truncate -s %dM %[2]s; losetup --find --show --sector-size %[3]d %[2]s", mebibytes, v.file, blockBytes)
	n.volumes = append(n.volumes, v)
	n.export(t, v)
	return v
}

func (n *nvmet) export(t *testing.T, v *nvmetVolume) {
	t.Helper()
	n.configfs(t, `mkdir $subsystem/namespaces/%[1]d; cd $subsystem/namespaces/%[1]d
		echo %s >device_path; echo %s >device_uuid; echo 1 >enable`, v.nsid, v.disk, v.id)
}

func (n *nvmet) resize(t *testing.T, v *nvmetVolume, mebibytes int) {
	t.Helper()
	n.configfs(t, "truncate -s %dM %s; losetup -c %s; echo 1 >$subsystem/namespaces/%d/revalidate_size", mebibytes, v.file, v.disk, v.nsid)
}

// secret runs an nvme-cli command that prints one.
func (n *nvmet) secret(t *testing.T, command string) string {
	t.Helper()
	lines := strings.Split(n.run(t, "nvme %s 2>/dev/null", command), "\n")
	return lines[len(lines)-1]
}
