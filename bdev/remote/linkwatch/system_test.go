//go:build system

package linkwatch

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
)

// inNamespace runs body in a copy of the test binary that has a network
// namespace of its own, holding two veth pairs: data0/peer0 and data1/peer1.
func inNamespace(t *testing.T, body func()) {
	const marker = "LINKWATCH_TEST_IN_NAMESPACE"
	if os.Getenv(marker) == "" {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), marker+"=1")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v (this test needs root)\n%s", err, out)
		}
		return
	}
	ip(t, "link set lo up")
	for _, n := range []string{"0", "1"} {
		ip(t, "link add data"+n+" type veth peer name peer"+n)
		ip(t, "link set peer"+n+" up")
		must(t, Port{Interface: "data" + n, Addresses: []netip.Prefix{netip.MustParsePrefix("10.9." + n + ".1/24")}}.SetUp())
	}
	body()
}

func ip(t *testing.T, args string) {
	t.Helper()
	if out, err := exec.Command("ip", strings.Fields(args)...).CombinedOutput(); err != nil {
		t.Fatalf("ip %s: %v: %s", args, err, out)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var (
	source0 = netip.MustParseAddr("10.9.0.1")
	target0 = netip.MustParseAddr("10.9.0.2")
)

func TestPulledCable(t *testing.T) {
	inNamespace(t, func() {
		other := watchWay(t, Binding{}, netip.MustParseAddr("10.9.1.2"))
		for _, from := range []Binding{{}, {Interface: "data0"}, {Source: source0}} {
			v := watchWay(t, from, target0)
			ip(t, "link set peer0 down")
			v.expect(t, "data0 has no carrier")
			ip(t, "link set peer0 up")
			v.expect(t, "")
		}
		if len(other) != 0 {
			t.Errorf("the other link's path was told %v", <-other)
		}
	})
}

func TestDefaultRouteDoesNotHideADeadSource(t *testing.T) {
	inNamespace(t, func() {
		ip(t, "route add default via 10.9.1.2")
		v := watchWay(t, Binding{Source: source0}, target0)
		ip(t, "link set data0 down")
		v.expect(t, "data0 is down")
		ip(t, "link set data0 up")
		v.expect(t, "")
		ip(t, "address del 10.9.0.1/24 dev data0")
		v.expect(t, "source address 10.9.0.1")
	})
}

func TestRoutes(t *testing.T) {
	inNamespace(t, func() {
		ip(t, "address add fd00:9::1/64 dev data0 nodad")
		for target, gateway := range map[string]string{"10.8.0.1": "10.9.0.2", "fd00:8::1": "fd00:9::2"} {
			v := watchWay(t, Binding{}, netip.MustParseAddr(target))
			v.expect(t, "no route to "+target)
			ip(t, "route add "+target+" via "+gateway)
			v.expect(t, "")
			ip(t, "route del "+target)
			v.expect(t, "no route to "+target)
		}
	})
}

func TestStoppedWatchIsSilent(t *testing.T) {
	inNamespace(t, func() {
		w, err := New()
		must(t, err)
		w.Watch(Binding{}, target0, func(err error) { t.Errorf("told %v after stop", err) })()
		v := make(results, 8)
		w.Watch(Binding{}, target0, func(err error) { v <- err })
		ip(t, "link set peer0 down")
		v.expect(t, "no carrier")
		w.Close()
	})
}

func TestPortSetUp(t *testing.T) {
	inNamespace(t, func() {
		ip(t, "link set data0 down")
		port := Port{Interface: "data0", MTU: 9000, Addresses: []netip.Prefix{netip.MustParsePrefix("10.7.0.1/16")}}
		must(t, port.SetUp())
		link, err := netlink.LinkByName("data0")
		must(t, err)
		addrs, err := netlink.AddrList(link, netlink.FAMILY_V4)
		must(t, err)
		if a := link.Attrs(); a.MTU != 9000 || a.Flags&net.FlagUp == 0 || len(addrs) != 2 {
			t.Fatalf("MTU %d, flags %v, addresses %v", a.MTU, a.Flags, addrs)
		}

		must(t, syscall.Seteuid(65534))
		defer func() { must(t, syscall.Seteuid(0)) }()
		must(t, port.SetUp())
		watchWay(t, Binding{}, netip.MustParseAddr("10.8.0.1")).expect(t, "no route")
		port.MTU = 1500
		if err := port.SetUp(); err == nil || !strings.Contains(err.Error(), "CAP_NET_ADMIN") {
			t.Errorf("a change without privileges: %v", err)
		}
	})
}
