package tcp

import (
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// patient returns options that an overloaded machine can meet.
func patient(address, subNQN string) Options {
	return Options{
		Address: address, SubNQN: subNQN, HostNQN: testHostNQN, HostID: [16]byte{1},
		KeepAlive: time.Minute, AdminTimeout: time.Minute, CommandTimeout: time.Minute,
	}
}

// runAll submits the transfers together, and waits for all to succeed.
func runAll(t *testing.T, p *poller.Poller, q *Queue, transfers []*transfer) {
	t.Helper()
	results := make(chan Result, len(transfers))
	p.Call(func() {
		for _, x := range transfers {
			x.Done = func(r Result) { results <- r }
			q.Submit(&x.Command)
		}
	})
	for range transfers {
		if r := <-results; r.Status != nvme.Success {
			p.Call(func() { t.Errorf("result %+v; the queue's failure: %v", r, q.Err()) })
			t.FailNow()
		}
	}
}

// exercise discovers a real target, and verifies I/O of many sizes to namespace 1, with 4096-byte blocks.
func exercise(t *testing.T, o Options) *Info {
	t.Helper()
	ctx, p := t.Context(), pollertest.Start(t, 1)[0]
	wantDiscovered(t, o)
	o.Notices = nvme.NoticeNamespaceChanged
	c, err := Connect(ctx, o)
	must(t, err)
	defer c.Close()
	namespace, err := c.IdentifyNamespace(ctx, 1)
	must(t, err)
	ids, err := c.NamespaceIDs(ctx, 1)
	must(t, err)
	if namespace.Format().LBADS != 12 || ids.UUID == [16]byte{} {
		t.Fatalf("format %+v, identifiers %v", namespace.Format(), ids)
	}
	q, err := c.ConnectQueue(ctx, 1, p)
	must(t, err)
	defer p.Call(q.Close)

	var writes, reads []*transfer
	lba, seed := uint64(0), uint64(time.Now().UnixNano()) // A target may still hold an earlier run's data.
	for i := range 200 {
		size := min([]int{1, 1, 2, 4, 5, 32, 17}[i%7]*4096, c.Info().MaxTransferBytes)
		writes = append(writes, newTransfer(p.Accel(), nvme.OpWrite, lba, randomBytes(seed+lba, size), 4096))
		reads = append(reads, newTransfer(p.Accel(), nvme.OpRead, lba, make([]byte, size), 4096))
		lba += uint64(size / 4096)
	}
	runAll(t, p, q, writes)
	runAll(t, p, q, []*transfer{{Command: Command{NVMe: nvme.Command{Opcode: nvme.OpFlush, NSID: 1}}}})
	runAll(t, p, q, reads)
	for i := range reads {
		wantBytes(t, "what was read", reads[i].memory.Bytes, writes[i].memory.Bytes)
	}
	must(t, c.Shutdown(ctx))
	return c.Info()
}

func wantDiscovered(t *testing.T, o Options) {
	t.Helper()
	subNQN := o.SubNQN
	o.SubNQN, o.Notices = nvme.DiscoveryNQN, nvme.NoticeDiscoveryChanged
	c, err := Connect(t.Context(), o)
	must(t, err)
	defer c.Close()
	entries, err := c.DiscoveryLog(t.Context())
	must(t, err)
	if !slices.ContainsFunc(entries, func(e nvme.DiscoveryEntry) bool { return nvme.Text(e.SUBNQN[:]) == subNQN }) {
		t.Fatalf("none of %d entries names %s", len(entries), subNQN)
	}
}

func startTarget(t *testing.T, config target.Config) Options {
	t.Helper()
	config.Namespaces = []target.Namespace{{Bytes: 16 << 20}}
	running, err := target.Start(config)
	if err != nil && strings.HasPrefix(config.Listen[0], "[") {
		t.Skipf("no IPv6 loopback: %v", err)
	}
	must(t, err)
	t.Cleanup(func() { running.Close() })
	return patient(running.Address(), running.NQN())
}

func TestOverLoopback(t *testing.T) {
	t.Run("IPv4", func(t *testing.T) {
		o := startTarget(t, target.Config{Listen: []string{"127.0.0.1:0"}})
		exercise(t, o)
		o.SubNQN += "x"
		_, err := Connect(t.Context(), o)
		wantError(t, err, ErrNoSubsystem)
	})
	t.Run("IPv6 without digests or in-capsule data", func(t *testing.T) {
		o := startTarget(t, target.Config{Listen: []string{"[::1]:0"}, InCapsuleBytes: -1, MaxH2CData: 8192})
		o.HeaderDigest, o.DataDigest = DigestOff, DigestOff
		exercise(t, o)
	})
}

func TestSocketsLingerForNoTime(t *testing.T) {
	c, err := Connect(t.Context(), startTarget(t, target.Config{Listen: []string{"127.0.0.1:0"}}))
	must(t, err)
	defer c.Close()
	p := pollertest.Start(t, 1)[0]
	q, err := c.ConnectQueue(t.Context(), 1, p)
	must(t, err)
	defer p.Call(q.Close)
	fd := q.socket.(*kernelSocket).fd
	linger, err := unix.GetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER)
	must(t, err)
	if linger.Onoff == 0 || linger.Linger != 0 {
		t.Errorf("linger is %+v", linger)
	}
}

// loopbackPair returns both ends of a TCP connection.
func loopbackPair(t *testing.T) (conn, peer net.Conn) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	conn, err = net.Dial("tcp", listener.Addr().String())
	must(t, err)
	peer, err = listener.Accept()
	must(t, err)
	return conn, peer
}

func TestKernelSocketGathers(t *testing.T) {
	conn, peer := loopbackPair(t)
	defer peer.Close()
	socket, err := detach(conn)
	must(t, err)
	defer socket.Close()
	got := make([]byte, 16)
	_, err = socket.Read(got)
	wantError(t, err, unix.EAGAIN)
	_, err = socket.Writev([][]byte{[]byte("one "), []byte("two")})
	must(t, err)
	n, err := peer.Read(got)
	must(t, err)
	wantBytes(t, "what arrived", got[:n], []byte("one two"))
}
