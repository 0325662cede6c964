package tcp

import (
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestKernelTellsADeadPeerFromOneThatDoesNotRead(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for TCP to probe")
	}
	t.Parallel()
	near, far := loopbackPair(t)
	must(t, far.(*net.TCPConn).SetReadBuffer(4096))
	host, err := detach(near)
	must(t, err)
	defer host.Close()
	peer, err := detach(far)
	must(t, err)
	defer peer.Close()
	for data := [][]byte{make([]byte, 1<<20)}; err == nil; {
		_, err = host.Writev(data)
	}
	for range 20 { // long enough for several window probes
		if time.Sleep(100 * time.Millisecond); silenceOf(host) > time.Second {
			t.Fatalf("a peer that answers probes has been silent for %v", silenceOf(host))
		}
	}

	dropAll := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
	must(t, unix.SetsockoptSockFprog(peer.(*kernelSocket).fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &dropAll}))
	for deadline := time.Now().Add(time.Minute); silenceOf(host) == 0; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			info, _ := unix.GetsockoptTCPInfo(host.(*kernelSocket).fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			t.Fatalf("a peer that drops every packet is not found silent: %+v", info)
		}
	}
}
