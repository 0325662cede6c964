//go:build system

package portfilter

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// enterNamespace gives the test's goroutine a network of its own, with the veth pair data0 and peer0. The thread ends with the test.
func enterNamespace(t *testing.T) {
	runtime.LockOSThread()
	must(t, unix.Unshare(unix.CLONE_NEWNET))
	addPair(t)
}

func addPair(t *testing.T) {
	must(t, netlink.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "data0"}, PeerName: "peer0"}))
	for _, name := range []string{"lo", "data0", "peer0"} {
		must(t, netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}))
	}
}

func start(t *testing.T, store handover.Store, interfaces ...string) *Filter {
	f := Inherit(store)
	f.Start(interfaces, zap.NewExample())
	t.Cleanup(f.Close)
	return f
}

func frame(kind uint16, payload ...byte) []byte {
	return slices.Concat(slices.Repeat([]byte{0xff}, 6), []byte{2, 0, 0, 0, 0, 1}, binary.BigEndian.AppendUint16(nil, kind), payload, make([]byte, 40))
}

func ip(from, to netip.Addr, protocol byte, payload ...byte) []byte {
	if from.Is4() {
		return frame(unix.ETH_P_IP, slices.Concat([]byte{0x45, 0, 0, 60, 0, 0, 0x40, 0, 64, protocol, 0, 0}, from.AsSlice(), to.AsSlice(), payload)...)
	}
	return frame(unix.ETH_P_IPV6, slices.Concat([]byte{0x60, 0, 0, 0, 0, 40, protocol, 64}, from.AsSlice(), to.AsSlice(), payload)...)
}

func segment(protocol byte, from, to netip.AddrPort) []byte {
	return ip(from.Addr(), to.Addr(), protocol, binary.BigEndian.AppendUint32(nil, uint32(from.Port())<<16|uint32(to.Port()))...)
}

func fragment(from netip.Addr) []byte {
	if from.Is6() {
		return ip(from, from, 44)
	}
	packet := ip(from, from, unix.IPPROTO_TCP)
	packet[ethernetBytes+7] = 1
	return packet
}

func endOf(address net.Addr) netip.AddrPort { return netip.MustParseAddrPort(address.String()) }

func TestVerdicts(t *testing.T) {
	const tcp, udp = unix.IPPROTO_TCP, unix.IPPROTO_UDP
	enterNamespace(t)
	f := start(t, handover.None, "data0")
	code, drops, err := f.load()
	must(t, err)
	defer code.Close()
	defer drops.Close()
	expect := func(admitted bool, what string, packet []byte) {
		t.Helper()
		verdict, err := code.Run(&ebpf.RunOptions{Data: packet})
		if must(t, err); (verdict != verdictDrop) != admitted {
			t.Errorf("%s got verdict %d: %x", what, int32(verdict), packet)
		}
	}
	expect(true, "ARP", frame(unix.ETH_P_ARP))
	expect(false, "another protocol", frame(unix.ETH_P_IPX))

	for _, pair := range [][2]string{{"127.0.0.1", "192.0.2.9"}, {"::1", "2001:db8::9"}} {
		local, stranger := netip.MustParseAddr(pair[0]), netip.MustParseAddr(pair[1])
		at := func(port uint16) netip.AddrPort { return netip.AddrPortFrom(local, port) }
		outside := netip.AddrPortFrom(stranger, 4420)
		listener, err := net.Listen("tcp", at(0).String())
		must(t, err)
		defer listener.Close()
		conn, err := net.Dial("tcp", listener.Addr().String())
		must(t, err)
		target, ours := endOf(conn.RemoteAddr()), endOf(conn.LocalAddr())

		expect(false, "another program's connection", segment(tcp, target, ours))
		expect(false, "a stranger's fragment", fragment(local))
		f.AdmitTarget(target)
		expect(true, "a target's connection", segment(tcp, target, ours))
		expect(true, "a target's fragment", fragment(local))
		expect(false, "a target's segment for no connection", segment(tcp, target, at(1)))
		expect(false, "a target's segment for another program's listener", segment(tcp, target, target))
		expect(false, "a target's datagram", segment(udp, target, ours))
		must(t, conn.(*net.TCPConn).SetLinger(0))
		must(t, conn.Close())
		expect(false, "a former target's segment", segment(tcp, target, ours))

		for _, bound := range []netip.Addr{local, netip.IPv6Unspecified()} {
			f.AdmitListener(netip.AddrPortFrom(bound, 9464))
			expect(true, "a segment for a listener", segment(tcp, outside, at(9464)))
			expect(bound != local, "a segment for its port at another address", segment(tcp, outside, netip.AddrPortFrom(stranger, 9464)))
			f.WithdrawListener(netip.AddrPortFrom(bound, 9464))
			expect(false, "a segment for a former listener", segment(tcp, outside, at(9464)))
		}

		query, err := net.Dial("udp", at(portDNS).String())
		must(t, err)
		defer query.Close()
		service, err := net.ListenPacket("udp", at(0).String())
		must(t, err)
		defer service.Close()
		expect(true, "an answer from DNS", segment(udp, at(portDNS), endOf(query.LocalAddr())))
		expect(false, "a datagram from DNS's port for a service", segment(udp, at(portDNS), endOf(service.LocalAddr())))

		if local.Is4() {
			expect(true, "fragmentation needed", ip(stranger, local, unix.IPPROTO_ICMP, 3, 4))
			expect(false, "a ping", ip(stranger, local, unix.IPPROTO_ICMP, 8))
			expect(true, "DHCP", segment(udp, at(67), at(68)))
			withOptions := ip(stranger, local, unix.IPPROTO_ICMP, 1, 1, 1, 1, 3, 4)
			withOptions[ethernetBytes]++
			expect(true, "an error behind options", withOptions)
		} else {
			expect(true, "packet too big", ip(stranger, local, unix.IPPROTO_ICMPV6, 2))
			expect(true, "a neighbour solicitation", ip(stranger, local, unix.IPPROTO_ICMPV6, 135))
			expect(true, "a multicast query", ip(stranger, local, 0, unix.IPPROTO_ICMPV6, 0, 5, 2, 0, 0, 1, 0, 130))
			expect(false, "a ping", ip(stranger, local, unix.IPPROTO_ICMPV6, 128))
			expect(true, "DHCP", segment(udp, at(547), at(546)))
		}
	}
}

// dropped sends a frame to data0, and reports whether the filter counted it. veth delivers it within the system call.
func dropped(t *testing.T, f *Filter, packet []byte) bool {
	peer, err := net.InterfaceByName("peer0")
	must(t, err)
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0)
	must(t, err)
	defer unix.Close(fd)
	before := f.Status()[0].Dropped
	must(t, unix.Sendto(fd, packet, 0, &unix.SockaddrLinklayer{Ifindex: peer.Index}))
	return f.Status()[0].Dropped > before
}

// loseNothing sends an IPv4 frame to data0 again and again while change runs many times. Each must get past the filter.
func loseNothing(t *testing.T, packet []byte, change func()) {
	socketOn := func(name string) int {
		device, err := net.InterfaceByName(name)
		must(t, err)
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0)
		must(t, err)
		t.Cleanup(func() { _ = unix.Close(fd) })
		// A socket for one protocol gets frames after the filter.
		must(t, unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: device.Index, Protocol: uint16(wire(unix.ETH_P_IP))}))
		must(t, unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 30}))
		return fd
	}
	out, in := socketOn("peer0"), socketOn("data0")
	changing, stop := context.WithCancel(t.Context())
	defer stop()
	result := make(chan error, 1)
	go func() {
		var err error
		for buffer := make([]byte, 1); err == nil && changing.Err() == nil; time.Sleep(20 * time.Microsecond) {
			if _, err = unix.Write(out, packet); err == nil {
				for err = unix.EINTR; errors.Is(err, unix.EINTR); {
					_, err = unix.Read(in, buffer)
				}
			}
		}
		result <- err
	}()
	for range 20 {
		change()
	}
	stop()
	if err := <-result; err != nil {
		t.Errorf("a frame was lost: %v", err)
	}
}

func TestSuccessors(t *testing.T) {
	enterNamespace(t)
	must(t, os.WriteFile("/proc/sys/net/ipv6/conf/all/disable_ipv6", []byte("1"), 0)) // or its own packets would be counted
	store := handover.NewMemory()
	defer func() { store.Close() }()
	var f *Filter
	succeed := func(interfaces ...string) {
		f.Close()
		next, err := store.Successor()
		must(t, err)
		store = next
		f = start(t, store, interfaces...)
	}
	attached := func() int {
		device, err := net.InterfaceByName("data0")
		must(t, err)
		result, err := link.QueryPrograms(link.QueryOptions{Target: device.Index, Attach: ebpf.AttachTCXIngress})
		must(t, err)
		return len(result.Programs)
	}
	listener := netip.MustParseAddrPort("192.0.2.1:4420")
	packet := segment(unix.IPPROTO_TCP, netip.MustParseAddrPort("192.0.2.9:999"), listener)

	f = start(t, store, "data0")
	if dropped(t, f, frame(unix.ETH_P_8021Q, append([]byte{0, 7}, packet[12:]...)...)) {
		t.Error("a frame of another VLAN was dropped")
	}
	if !dropped(t, f, frame(unix.ETH_P_8021Q, append([]byte{0x60, 0}, packet[12:]...)...)) {
		t.Error("a priority tag got a frame past the filter")
	}
	f.AdmitListener(listener)
	if f.Close(); attached() != 1 {
		t.Error("the filter ended with its daemon")
	}
	if succeed("data0"); attached() != 1 || dropped(t, f, packet) {
		t.Error("the successor did not take over the filter and its listeners")
	}
	loseNothing(t, packet, func() { succeed("data0") })
	if f.Prune(); !dropped(t, f, packet) {
		t.Error("the predecessor's listener stayed open")
	}

	must(t, netlink.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "data0"}}))
	addPair(t)
	if f.Status()[0].Attached {
		t.Error("the filter of a deleted interface counts as attached")
	}
	if succeed("data0"); attached() != 1 || !f.Status()[0].Attached {
		t.Error("the new interface has no filter")
	}
	succeed()
	for deadline := time.Now().Add(30 * time.Second); attached() > 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("a filter that is no longer wanted stayed")
		}
	}
}
