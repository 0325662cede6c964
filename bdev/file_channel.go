package bdev

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Open implements Device.
func (f *File) Open(p *poller.Poller) Channel {
	c := &fileChannel{device: f, poller: p}
	c.waiter.Resume = c.startWaiting
	return c
}

type fileChannel struct {
	device  *File
	poller  *poller.Poller
	waiting Queue // for a buffer
	waiter  accel.Waiter
	free    []*fileTask
}

// fileTask carries a request across its accel sequence and the device's goroutine.
type fileTask struct {
	channel     *fileChannel
	request     *Request // nil once a cancelled request has left
	buffer      []byte
	transferred func(error)
	served      func()

	offset  int64
	durable bool
	status  nvme.Status

	mu        sync.Mutex // held while the hole is punched
	holeBytes int64
}

func (c *fileChannel) Submit(r *Request) {
	switch {
	case r.Op.Modifies() && c.device.info.ReadOnly:
		r.Done(nvme.NamespaceWriteProtected | nvme.DoNotRetry)
	case r.Op == OpRead || r.Op == OpWrite:
		c.waiting.Push(r)
		c.startWaiting()
	default:
		t := c.newTask(r)
		if r.Op != OpFlush {
			t.holeBytes = int64(r.Blocks) * int64(c.device.info.BlockBytes)
		}
		c.device.enqueue(t)
	}
}

func (c *fileChannel) startWaiting() {
	pool := c.poller.Accel().Pool()
	for r := c.waiting.Front(); r != nil; r = c.waiting.Front() {
		buffer := pool.Get(r.Data.Size())
		if buffer == nil {
			pool.Wait(&c.waiter)
			return
		}
		c.waiting.Remove(r)
		c.newTask(r).transfer(buffer)
	}
}

func (c *fileChannel) newTask(r *Request) *fileTask {
	if len(c.free) == 0 {
		t := &fileTask{channel: c}
		t.transferred = t.finishTransfer
		t.served = func() { t.end(t.status) }
		c.free = append(c.free, t)
	}
	t := c.free[len(c.free)-1]
	c.free = c.free[:len(c.free)-1]
	t.request, r.Holder = r, t
	t.offset, t.holeBytes = int64(r.LBA)*int64(c.device.info.BlockBytes), 0
	t.durable = r.Op == OpFlush || r.FUA && r.Op.Modifies()
	return t
}

func (t *fileTask) transfer(buffer []byte) {
	r := t.request
	t.buffer = buffer
	if r.Op == OpRead {
		if _, err := t.channel.device.file.ReadAt(buffer, t.offset); err != nil {
			t.end(nvme.UnrecoveredReadError)
			return
		}
		r.Data.Reverse()
	}
	r.Data.Bind(buffer)
	r.Data.Finish(t.transferred)
}

func (t *fileTask) finishTransfer(err error) {
	status := StatusOf(err)
	if t.request.Holder == nil { // cancelled while an accel driver held it
		status = nvme.AbortRequested
	}
	if status == nvme.Success && t.request.Op == OpWrite {
		_, err = t.channel.device.file.WriteAt(t.buffer, t.offset)
		if status = writeStatus(err); status == nvme.Success && t.durable {
			t.releaseBuffer()
			t.channel.device.enqueue(t)
			return
		}
	}
	t.end(status)
}

func (t *fileTask) releaseBuffer() {
	if t.buffer != nil {
		t.channel.poller.Accel().Pool().Put(t.buffer)
		t.buffer = nil
	}
}

func (t *fileTask) end(status nvme.Status) {
	r := t.request
	t.request = nil
	t.releaseBuffer()
	t.channel.free = append(t.channel.free, t)
	if r != nil {
		r.Holder = nil
		r.Done(status)
	}
}

// punch runs on the device's goroutine.
func (t *fileTask) punch() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.holeBytes == 0 {
		return nil
	}
	return uninterrupted(func() error { return unix.Fallocate(t.channel.device.fd, punchHole, t.offset, t.holeBytes) })
}

// Cancel waits for a hole that is being punched at this moment, and for no sync.
func (c *fileChannel) Cancel(r *Request) {
	if c.waiting.Remove(r) {
		r.Done(nvme.AbortRequested)
		return
	}
	t, started := r.Holder.(*fileTask)
	r.Holder = nil
	if !started || t.buffer != nil {
		return // finishTransfer will see to it.
	}
	t.mu.Lock()
	t.holeBytes = 0
	t.mu.Unlock()
	t.request = nil
	r.Done(nvme.AbortRequested)
}

func (c *fileChannel) Close() {
	c.waiting.mustBeEmpty()
	c.poller.Accel().Pool().Leave(&c.waiter)
}
