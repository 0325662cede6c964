package nbd

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

const testBytes = 1 << 16

// fakeDevice panics on a range outside it.
type fakeDevice struct {
	mu    sync.Mutex
	data  [testBytes]byte
	calls []string
	err   error
	hold  chan struct{} // if set, Flush waits for it
}

func (d *fakeDevice) do(call string, offset, length int64, change func([]byte)) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, call)
	change(d.data[offset : offset+length])
	return d.err
}

func (d *fakeDevice) ReadAt(_ context.Context, data []byte, offset int64) error {
	return d.do("read", offset, int64(len(data)), func(b []byte) { copy(data, b) })
}

func (d *fakeDevice) WriteAt(_ context.Context, data []byte, offset int64) error {
	return d.do("write", offset, int64(len(data)), func(b []byte) { copy(b, data) })
}

func (d *fakeDevice) WriteThrough(_ context.Context, data []byte, offset int64) error {
	return d.do("write through", offset, int64(len(data)), func(b []byte) { copy(b, data) })
}

func (d *fakeDevice) WriteZeroes(_ context.Context, offset, length int64) error {
	return d.do("zero", offset, length, func(b []byte) { clear(b) })
}

func (d *fakeDevice) Deallocate(_ context.Context, offset, length int64) error {
	return d.do("deallocate", offset, length, func([]byte) {})
}

func (d *fakeDevice) Flush(context.Context) error {
	if d.hold != nil {
		<-d.hold
	}
	return d.do("flush", 0, 0, func([]byte) {})
}

func newServer(d *fakeDevice) *Server {
	return &Server{Device: d, Bytes: testBytes, BlockBytes: 4096, CanDeallocate: true, CanWriteZeroes: true}
}

func wire(parts ...any) (out []byte) {
	for _, part := range parts {
		out, _ = binary.Append(out, be, part)
	}
	return out
}

func option(code uint32, data []byte) []byte {
	return wire(optionHeader{magicOption, code, uint32(len(data))}, data)
}

func command(kind, flags uint16, offset uint64, length uint32) []byte {
	return wire(request{magicRequest, flags, kind, 7, offset, length})
}

var (
	hello     = wire(uint32(flagFixedNewstyle | flagNoZeroes))
	opening   = wire(hello, option(optExportName, nil))
	openBytes = 18 + 10 // the greeting, and the answer to opening
)

// converse plays a whole client, and returns all that the server said.
func converse(s *Server, input []byte) []byte {
	var output bytes.Buffer
	s.serveClient(context.Background(), struct {
		io.Reader
		io.Writer
	}{bytes.NewReader(input), &output})
	return output.Bytes()
}

func TestNegotiation(t *testing.T) {
	reply := func(option, kind uint32, data ...any) []byte {
		return wire(uint64(0x3e889045565a9), option, kind, uint32(len(wire(data...))), wire(data...))
	}
	export := wire(uint64(testBytes), uint16(0x16d))
	described := func(option uint32) []byte {
		return wire(reply(option, 3, uint16(0), export), reply(option, 3, uint16(3), []uint32{1, 4096, 32 << 20}), reply(option, 1))
	}
	named := wire(uint32(2), []byte("ab"), []uint16{1, 3})
	for name, c := range map[string]struct{ input, want []byte }{
		"go":               {wire(hello, option(optGo, named)), described(7)},
		"info, then abort": {wire(hello, option(optInfo, named), option(optAbort, nil), option(optList, nil)), wire(described(6), reply(2, 1))},
		"export name":      {opening, export},
		"old client":       {wire(uint32(0), option(optExportName, nil)), wire(export, make([]byte, 124))},
		"list":             {wire(hello, option(optList, nil)), wire(reply(3, 2, uint32(0)), reply(3, 1))},
		"unknown option":   {wire(hello, option(8, []byte{1}), option(optGo, named)), wire(reply(8, 1<<31|1), described(7))},
		"name too long":    {wire(hello, option(optGo, wire(uint32(0xffffffff), uint16(0)))), reply(7, 1<<31|3)},
		"huge option":      {wire(hello, option(optGo, make([]byte, maxOptionBytes+1))), nil},
		"unknown flags":    {wire(uint32(4), option(optList, nil)), nil},
	} {
		want := wire([]byte("NBDMAGICIHAVEOPT\x00\x03"), c.want)
		if got := converse(newServer(&fakeDevice{}), c.input); !bytes.Equal(got, want) {
			t.Errorf("%s:\n got %x\nwant %x", name, got, want)
		}
	}
}

func TestRequests(t *testing.T) {
	payload := []byte("abc")
	for name, c := range map[string]struct {
		input    []byte
		readOnly bool
		failure  error
		code     uint32
		calls    []string
	}{
		"write":             {input: wire(command(cmdWrite, 0, 1, 3), payload), calls: []string{"write"}},
		"write with FUA":    {input: wire(command(cmdWrite, cmdFlagFUA, 1, 3), payload), calls: []string{"write through"}},
		"flush":             {input: command(cmdFlush, 0, 0, 0), calls: []string{"flush"}},
		"trim with FUA":     {input: command(cmdTrim, cmdFlagFUA, 0, testBytes), calls: []string{"deallocate", "flush"}},
		"zeroes":            {input: command(cmdWriteZeroes, cmdFlagNoHole, 5, 9), calls: []string{"zero"}},
		"read past the end": {input: command(cmdRead, 0, testBytes-1, 2), code: errInvalid},
		"offset that wraps": {input: command(cmdRead, 0, 1<<64-1, 2), code: errInvalid},
		"write past it":     {input: wire(command(cmdWrite, 0, testBytes-1, 3), payload), code: errNoSpace},
		"huge read":         {input: command(cmdRead, 0, 0, 1<<32-1), code: errInvalid},
		"unknown command":   {input: command(99, 0, 0, 0), code: errInvalid},
		"unknown flag":      {input: command(cmdRead, 1<<9, 0, 1), code: errInvalid},
		"read-only":         {input: wire(command(cmdWrite, 0, 0, 3), payload), readOnly: true, code: errPermission},
		"failed read":       {input: command(cmdRead, 0, 0, 3), failure: io.ErrClosedPipe, code: errIO, calls: []string{"read"}},
		"full":              {input: command(cmdWriteZeroes, 0, 0, 3), failure: nvme.CapacityExceeded.Err(), code: errNoSpace, calls: []string{"zero"}},
	} {
		d := &fakeDevice{err: c.failure}
		s := newServer(d)
		s.ReadOnly = c.readOnly
		s.Report = func(err error) {
			if errors.Is(err, ErrProtocol) {
				t.Errorf("%s: lost the framing: %v", name, err)
			}
		}
		got := converse(s, wire(opening, c.input, command(cmdDisconnect, 0, 0, 0)))[openBytes:]
		if want := wire(uint32(0x67446698), c.code, uint64(7)); !bytes.Equal(got, want) || !slices.Equal(d.calls, c.calls) {
			t.Errorf("%s: got %x after %v, want %x after %v", name, got, d.calls, want, c.calls)
		}
	}
}

func socketPath(t *testing.T) string {
	dir, err := os.MkdirTemp("", "nbd")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return filepath.Join(dir, "socket")
}

func TestARequestOvertakesASlowOne(t *testing.T) {
	d := &fakeDevice{hold: make(chan struct{})}
	copy(d.data[1:], "abc")
	listener, err := Listen(socketPath(t))
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	served := make(chan error)
	go func() { served <- newServer(d).Serve(ctx, listener) }()
	conn, err := net.Dial("unix", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	_, _ = conn.Write(wire(opening, command(cmdFlush, 0, 0, 0), command(cmdRead, 0, 1, 3)))
	got := make([]byte, openBytes+16+3)
	if _, err := io.ReadFull(conn, got); err != nil || !bytes.HasSuffix(got, []byte("abc")) {
		t.Fatalf("got %x, %v", got, err)
	}
	cancel()
	close(d.hold)
	if rest, err := io.ReadAll(conn); err != nil || len(rest) != 16 {
		t.Errorf("a stopping server sent %x, %v; want the reply to the flush", rest, err)
	}
	if err := <-served; err != nil {
		t.Error(err)
	}
}

func TestListenReplacesOnlyADeadSocket(t *testing.T) {
	path := socketPath(t)
	first, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := Listen(path); err == nil {
		t.Error("replaced a live socket")
	}
	first.SetUnlinkOnClose(false)
	_ = first.Close()
	second, err := Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	_ = second.Close()
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Listen(path); err == nil {
		t.Error("replaced a file")
	}
}

func FuzzClient(f *testing.F) {
	f.Add(wire(hello, option(optList, nil), option(optGo, make([]byte, 6)), command(cmdRead, 0, 0, 512)))
	f.Add(wire(opening, command(cmdWrite, 1, 9, 2), []byte("ab"), command(cmdTrim, 0, 0, 99), command(cmdWriteZeroes, 2, testBytes, 0)))
	f.Fuzz(func(t *testing.T, input []byte) {
		if len(input) > 1024 {
			return
		}
		converse(newServer(&fakeDevice{}), input)
		d := &fakeDevice{}
		readOnly := newServer(d)
		readOnly.ReadOnly = true
		converse(readOnly, input)
		if slices.ContainsFunc(d.calls, func(call string) bool { return call != "read" && call != "flush" }) {
			t.Errorf("a read-only export did %v", d.calls)
		}
	})
}
