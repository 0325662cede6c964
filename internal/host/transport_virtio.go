package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host/virtio"
	"github.com/npid-project/npid/nvme"
)

const (
	virtioSocketName = "vhost"
	virtioFeatures   = virtio.ReadOnly | virtio.BlockSize | virtio.Flush | virtio.Multiqueue | virtio.Discard | virtio.Zeroes |
		virtio.Indirect | virtio.EventIndex
	virtioMaxDepth = 1024
)

// ErrNotNVMe is the error of admin commands and registers on a virtio-blk device.
var ErrNotNVMe = errors.New("a virtio-blk device has no NVMe admin commands or registers")

// virtioTransport is a virtio-blk device behind a vhost-user socket.
type virtioTransport struct {
	offer resources
	conn  *virtio.Conn
	rings []atomic.Pointer[virtio.Ring] // by queue id, which counts from 1
}

func virtioSocket(path string) (string, bool) {
	for _, socket := range []string{path, filepath.Join(path, virtioSocketName)} {
		if info, err := os.Stat(socket); err == nil && info.Mode().Type() == fs.ModeSocket {
			return socket, strings.HasPrefix(filepath.Base(socket), virtioSocketName)
		}
	}
	return "", false
}

func openVirtio(ctx context.Context, path string, options Options) (*Controller, error) {
	conn, err := virtio.Dial(ctx, path, virtioFeatures, options.Timeout)
	if err != nil {
		return nil, fmt.Errorf("attach to %s: %w", path, err)
	}
	tr := &virtioTransport{conn: conn, rings: make([]atomic.Pointer[virtio.Ring], conn.Queues+1)}
	memory := &tr.offer.memory
	if tr.offer.file, memory.Bytes, err = NewSharedMemory(options.MemoryBytes); err == nil {
		memory.Address = vfioMemoryAddress
		err = conn.Share(int(tr.offer.file.Fd()), memory.Address, len(memory.Bytes))
	}
	if err == nil && conn.Features&virtio.Indirect == 0 {
		err = errors.New("the driver needs indirect descriptors")
	}
	if err != nil {
		tr.close()
		return nil, fmt.Errorf("attach to %s: %w", path, err)
	}
	c := newController(tr, options)
	c.virtio, c.maxQueues, c.capabilities = tr, conn.Queues, virtioMaxDepth
	copy(c.identity.MN[:], "virtio-blk")
	if conn.Features&virtio.Discard != 0 {
		c.identity.ONCS |= nvme.ONCSDatasetManagement
	}
	if conn.Features&virtio.Zeroes != 0 {
		c.identity.ONCS |= nvme.ONCSWriteZeroes
	}
	if conn.Features&virtio.Flush != 0 {
		c.identity.VWC = 1
	}
	return c, nil
}

// IsVirtio reports whether the device is virtio-blk.
func (c *Controller) IsVirtio() bool { return c.virtio != nil }

func (c *Controller) errNoAdminQueue() error {
	if c.virtio != nil {
		return ErrNotNVMe
	}
	return errDisabled
}

// closeVirtqueues stops every ring, upon which the device flushes.
func (c *Controller) closeVirtqueues(ctx context.Context) (err error) {
	c.mu.Lock()
	queues := slices.Collect(maps.Values(c.queues))
	c.mu.Unlock()
	for _, q := range queues {
		err = errors.Join(err, q.Close(ctx))
	}
	return err
}

func (tr *virtioTransport) namespace(id uint32) (*Namespace, error) {
	if id > 1 {
		return nil, fmt.Errorf("a virtio-blk device has no namespace %d", id)
	}
	bytes, blockBytes, err := tr.conn.Size()
	if err != nil {
		return nil, err
	}
	if blockBytes < virtio.SectorBytes || blockBytes > nvme.PageBytes || blockBytes&(blockBytes-1) != 0 {
		return nil, fmt.Errorf("the disk has blocks of %d bytes, which the driver cannot use", blockBytes)
	}
	return &Namespace{ID: 1, BlockBytes: blockBytes, Blocks: bytes / uint64(blockBytes), ReadOnly: tr.conn.Features&virtio.ReadOnly != 0}, nil
}

func (tr *virtioTransport) resources() *resources { return &tr.offer }

// read has only CSTS, so that a wait notices when the device has gone.
func (tr *virtioTransport) read(_ context.Context, offset uint32, _ int) (uint64, error) {
	if offset != nvme.RegCSTS {
		return 0, ErrNotNVMe
	}
	return uint64(nvme.CSTSReady), tr.err()
}

func (*virtioTransport) write(context.Context, uint32, int, uint64) error { return ErrNotNVMe }
func (*virtioTransport) notify(_, _ uint32)                               {}
func (*virtioTransport) route(context.Context, uint16) error              { return ErrNotNVMe }
func (*virtioTransport) reset(context.Context) error                      { return ErrNotNVMe }
func (tr *virtioTransport) err() error                                    { return tr.conn.Err() }

func (tr *virtioTransport) await(id uint16, timeout time.Duration) bool {
	ring := tr.rings[id].Load()
	return ring != nil && ring.Await(timeout)
}

func (tr *virtioTransport) close() {
	tr.conn.Close()
	for id := range tr.rings {
		if ring := tr.rings[id].Swap(nil); ring != nil {
			ring.Close()
		}
	}
	_ = tr.offer.file.Close() // Closing one that was never opened is harmless.
	_ = unix.Munmap(tr.offer.memory.Bytes)
}
