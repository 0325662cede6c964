package tcp

import (
	"bytes"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// clearRecords buffers both ways as TLS does, without the cipher.
type clearRecords struct{ in, out bytes.Buffer }

func withRecordLayer(below Socket) Socket { return newTLSSocket(below, new(clearRecords)) }

func (c *clearRecords) Buffered() bool { return c.in.Len() > 0 }
func (c *clearRecords) Unsent() bool   { return c.out.Len() > 0 }

func (c *clearRecords) Read(p []byte, read func([]byte) (int, error)) (int, error) {
	if !c.Buffered() {
		c.in.Grow(64 << 10)
		ahead := c.in.AvailableBuffer()[:64<<10]
		n, err := read(ahead)
		if err != nil {
			return 0, err
		}
		c.in.Write(ahead[:n])
	}
	return c.in.Read(p[:min(len(p), 16<<10)])
}

func (c *clearRecords) Flush(write func([]byte) (int, error)) error {
	for c.Unsent() {
		n, err := write(c.out.Bytes())
		if c.out.Next(n); err != nil {
			return err
		}
	}
	return nil
}

func (c *clearRecords) Writev(buffers [][]byte, write func([]byte) (int, error)) (taken int, err error) {
	for _, buffer := range buffers {
		if err := c.Flush(write); err != nil {
			return taken, err
		}
		c.out.Write(buffer)
		taken += len(buffer)
	}
	return taken, c.Flush(write)
}

func TestRecordLayerIsEmptiedWithoutFurtherTraffic(t *testing.T) {
	r := newRig(t, shape{wrap: withRecordLayer})
	r.socket.room = 10
	x := r.submit(nvme.OpRead, make([]byte, 60<<10))
	r.settle()
	r.socket.room = unlimited
	r.give(r.expect(pdu.TypeCommand).command.CID, 0, make([]byte, 60<<10), lastAndSuccess)
	r.wantResult(x, Answered, nvme.Success)
}

func TestRecordLayerFailsToFlush(t *testing.T) {
	r := newRig(t, shape{wrap: withRecordLayer})
	r.socket.room = 10
	x := r.submit(nvme.OpFlush, nil)
	r.settle()
	r.socket.room, r.socket.writeErr = unlimited, unix.EPIPE
	r.wantResult(x, Unknown, nvme.HostPathError)
}

func TestCommandTakenByAFailingRecordLayerMayHaveBeenSent(t *testing.T) {
	r := newRig(t, shape{wrap: withRecordLayer})
	r.socket.writeErr = unix.EPIPE
	r.wantResult(r.submit(nvme.OpFlush, nil), Unknown, nvme.HostPathError)
}
