package vfiouser

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/npi/internal/npitest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const patience = time.Minute

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

func eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(200 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

// daemon is what outlives a process: the device, the socket's path, the store and the log.
type daemon struct {
	device  *npitest.Device
	path    string
	store   *handover.Memory
	log     *zap.Logger
	logs    *observer.ObservedLogs
	options Options

	pollers []*poller.Poller
	server  *Server
}

func newDaemon(t testing.TB) *daemon {
	folder, err := os.MkdirTemp("", "vfu")
	check(t, err)
	core, logs := observer.New(zap.InfoLevel)
	d := &daemon{device: npitest.NewDevice(t), path: filepath.Join(folder, "cntrl"), store: handover.NewMemory(), log: zap.New(core), logs: logs}
	t.Cleanup(func() {
		d.store.Close()
		_ = os.RemoveAll(folder)
	})
	return d
}

func (d *daemon) newFunction(pollers []*poller.Poller, store handover.Store) (*npi.Function, error) {
	subsystem, err := d.device.Subsystem()
	if err != nil {
		return nil, err
	}
	return npi.NewFunction(npi.Config{Name: "f", Subsystem: subsystem, Pollers: pollers, Store: store, Log: d.log})
}

func (d *daemon) start(t testing.TB) {
	t.Helper()
	f, err := d.newFunction(d.pollers, d.store)
	check(t, err)
	d.server, err = Serve(f, d.path, d.options)
	check(t, err)
}

func startDaemon(t testing.TB, options Options) *daemon {
	t.Helper()
	d := newDaemon(t)
	d.options, d.pollers = options, pollertest.Start(t, 2)
	d.start(t)
	t.Cleanup(func() {
		check(t, d.server.Close())
		equal(t, "the number of descriptors left in the store", d.store.Len(), 0)
	})
	return d
}

// restart suspends the server, calls meanwhile, and starts a successor.
func (d *daemon) restart(t testing.TB, meanwhile func()) {
	t.Helper()
	check(t, d.server.Suspend(context.Background()))
	var err error
	d.store, err = d.store.Successor()
	check(t, err)
	meanwhile()
	d.start(t)
}

func (d *daemon) open(t testing.TB, options host.Options) *host.Controller {
	t.Helper()
	c, err := host.Open(t.Context(), d.path, options)
	check(t, err)
	t.Cleanup(c.Abandon)
	return c
}

func (d *daemon) logged(snippet string) int { return d.logs.FilterMessageSnippet(snippet).Len() }

// client speaks the protocol byte by byte.
type client struct {
	testing.TB
	conn   *net.UnixConn
	lastID uint16
}

type answer struct {
	header
	body []byte
	fds  []int
}

var vmmVersion = append(appendUint32s(nil, 0), `{"capabilities":{}}`+"\x00"...)

func (d *daemon) dial(t testing.TB) *client {
	t.Helper()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: d.path})
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	return &client{TB: t, conn: conn}
}

func (d *daemon) attach(t testing.TB) *client {
	t.Helper()
	c := d.dial(t)
	c.must(commandVersion, vmmVersion)
	return c
}

func message(id, command uint16, flags uint32, body []byte) []byte {
	wire := make([]byte, headerBytes, headerBytes+len(body))
	header{id: id, command: command, size: uint32(cap(wire)), flags: flags}.put(wire)
	return append(wire, body...)
}

func (c *client) write(wire []byte, fds ...int) {
	c.Helper()
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := c.conn.WriteMsgUnix(wire, rights, nil)
	check(c, err)
}

func (c *client) receive() (a answer) {
	c.Helper()
	head, control := make([]byte, headerBytes), make([]byte, 256)
	n, controlBytes, _, _, err := c.conn.ReadMsgUnix(head, control)
	check(c, err)
	equal(c, "the size of the header", n, headerBytes)
	a.header, a.fds = parseHeader(head), parseRights(control[:controlBytes])
	c.Cleanup(func() { closeAll(a.fds) })
	a.body = make([]byte, a.size-headerBytes)
	_, err = io.ReadFull(c.conn, a.body)
	check(c, err)
	return a
}

func (c *client) call(command uint16, body []byte, fds ...int) answer {
	c.Helper()
	c.lastID++
	c.write(message(c.lastID, command, 0, body), fds...)
	a := c.receive()
	equal(c, "the reply's id", a.id, c.lastID)
	equal(c, "the reply's command", a.command, command)
	return a
}

func (c *client) must(command uint16, body []byte, fds ...int) answer {
	c.Helper()
	a := c.call(command, body, fds...)
	equal(c, "the reply's errno", unix.Errno(a.errno), 0)
	equal(c, "the reply's flags", a.flags, flagReply)
	return a
}

func (c *client) expectEnd() {
	c.Helper()
	if n, err := c.conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) && !errors.Is(err, unix.ECONNRESET) {
		c.Fatalf("read %d bytes and %v, want the end of the connection", n, err)
	}
}

func access(region uint32, offset uint64, count uint32, data ...uint32) []byte {
	return appendUint32s(appendUint32s(le.AppendUint64(nil, offset), region, count), data...)
}

func (c *client) register(offset uint64) uint32 {
	c.Helper()
	return le.Uint32(c.must(commandRegionRead, access(regionBAR0, offset, 4)).body[accessBytes:])
}

func mapBody(address, size uint64) []byte {
	body := appendUint32s(nil, dmaMapBytes, dmaReadable|dmaWritable, 0, 0)
	return le.AppendUint64(le.AppendUint64(body, address), size)
}

func unmapBody(flags uint32, address, size uint64) []byte {
	return le.AppendUint64(le.AppendUint64(appendUint32s(nil, dmaUnmapBytes, flags), address), size)
}

func irqBody(flags, index, start, count uint32) []byte {
	return appendUint32s(nil, setIRQsBytes, flags, index, start, count)
}

func regionBody(room, index uint32) []byte { return appendUint32s(nil, room, 0, index, 0, 0, 0, 0, 0) }

func newMemory(t testing.TB, size int) (fd int, memory []byte) {
	t.Helper()
	file, memory, err := host.NewSharedMemory(size)
	check(t, err)
	t.Cleanup(func() {
		_ = unix.Munmap(memory)
		_ = file.Close()
	})
	return int(file.Fd()), memory
}

func newEventFD(t testing.TB) int {
	t.Helper()
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	check(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

func signalled(fd int) bool {
	_, err := unix.Read(fd, make([]byte, 8))
	return err == nil
}

// adminQueue is just enough of a driver to cause completions.
type adminQueue struct {
	*client
	memory []byte
	count  uint32
}

func (c *client) enable() *adminQueue {
	const configCommand, memoryAndBusMaster = 4, 6
	fd, memory := newMemory(c, 2*nvme.PageBytes)
	c.must(commandDMAMap, mapBody(0, 2*nvme.PageBytes), fd)
	c.must(commandRegionWrite, access(regionConfig, configCommand, 4, memoryAndBusMaster))
	c.must(commandRegionWrite, access(regionBAR0, nvme.RegAQA, 4, 63<<16|63))
	c.must(commandRegionWrite, access(regionBAR0, nvme.RegACQ, 8, nvme.PageBytes, 0))
	c.must(commandRegionWrite, access(regionBAR0, nvme.RegCC, 4, nvme.CCEnable|nvme.CCEntrySizes))
	equal(c, "CSTS", c.register(nvme.RegCSTS), nvme.CSTSReady)
	return &adminQueue{client: c, memory: memory}
}

// complete runs a command, and returns after its interrupt, if it has one.
func (q *adminQueue) complete() {
	q.Helper()
	command := nvme.Command{Opcode: nvme.AdminGetFeatures, CDW10: uint32(nvme.FeatureArbitration)}
	copy(q.memory[q.count*nvme.CommandBytes:], command.Bytes()[:])
	phase := nvme.PageBytes + q.count*nvme.CompletionBytes + 14
	q.count++
	q.must(commandRegionWrite, access(regionBAR0, nvme.RegDoorbells, 4, q.count))
	eventually(q, "a completion", func() bool { return q.memory[phase]&1 != 0 })
	q.register(nvme.RegCSTS)
}

func (q *adminQueue) acknowledge() {
	q.must(commandRegionWrite, access(regionBAR0, nvme.RegDoorbells+4, 4, q.count))
}
