package bdev

import (
	"context"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Memory is a device in RAM. It takes pages only as they are written.
type Memory struct {
	info Info
	data []byte
}

// NewMemory returns a device of zeroes.
func NewMemory(blockBytes int, blocks uint64) (*Memory, error) {
	if err := checkGeometry(blockBytes, blocks); err != nil {
		return nil, err
	}
	data, err := unix.Mmap(-1, 0, int(blocks)*blockBytes,
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("reserve %d blocks of memory: %w", blocks, err)
	}
	info := Info{BlockBytes: blockBytes, Blocks: blocks, WriteZeroes: true, Deallocate: true}
	return &Memory{info: info, data: data}, nil
}

func checkGeometry(blockBytes int, blocks uint64) error {
	const maxBlocks = 1 << 50 // keeps byte offsets within an int64
	if blockBytes != 512 && blockBytes != 4096 {
		return fmt.Errorf("block size is %d, not 512 or 4096", blockBytes)
	}
	if blocks == 0 || blocks > maxBlocks {
		return fmt.Errorf("a device cannot have %d blocks", blocks)
	}
	return nil
}

// Bytes is the device's contents, valid until Close.
func (m *Memory) Bytes() []byte { return m.data }

// Info implements Device.
func (m *Memory) Info() Info { return m.info }

// Open implements Device.
func (m *Memory) Open(p *poller.Poller) Channel { return &memoryChannel{device: m, poller: p} }

// Close implements Device.
func (m *Memory) Close(context.Context) error {
	data := m.data
	if data == nil {
		return nil
	}
	m.data = nil
	return unix.Munmap(data)
}

type memoryChannel struct {
	device *Memory
	poller *poller.Poller
	free   []*memoryTransfer
}

// memoryTransfer carries a request across its accel sequence.
type memoryTransfer struct {
	request *Request
	done    func(error)
}

func (c *memoryChannel) Submit(r *Request) {
	if r.Op == OpFlush {
		r.Done(nvme.Success)
		return
	}
	blockBytes := uint64(c.device.info.BlockBytes)
	blocks := c.device.data[r.LBA*blockBytes:][:uint64(r.Blocks)*blockBytes]
	switch r.Op {
	case OpRead:
		r.Data.Reverse()
		c.transfer(r, blocks)
	case OpWrite:
		c.transfer(r, blocks)
	default:
		zero(blocks, int(r.LBA*blockBytes))
		r.Done(nvme.Success)
	}
}

// zero gives whole pages back to the kernel, so that discarding a large device does not make it resident.
func zero(blocks []byte, offset int) {
	page := os.Getpagesize()
	head := min(-offset&(page-1), len(blocks))
	tail := head + (len(blocks)-head)&^(page-1)
	if tail == head || unix.Madvise(blocks[head:tail], unix.MADV_DONTNEED) != nil {
		clear(blocks)
		return
	}
	clear(blocks[:head])
	clear(blocks[tail:])
}

func (c *memoryChannel) transfer(r *Request, blocks []byte) {
	if len(c.free) == 0 {
		t := new(memoryTransfer)
		t.done = func(err error) {
			c.free = append(c.free, t)
			t.request.Done(StatusOf(err))
		}
		c.free = append(c.free, t)
	}
	t := c.free[len(c.free)-1]
	c.free = c.free[:len(c.free)-1]
	t.request = r
	r.Data.Bind(blocks)
	r.Data.Finish(t.done)
}

// Cancel lets the request land now: only an accel driver can be holding it.
func (c *memoryChannel) Cancel(*Request) { c.poller.Accel().Drain() }

func (*memoryChannel) Close() {}
