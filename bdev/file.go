package bdev

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
)

const punchHole = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE

// FileOptions says how to open a file.
type FileOptions struct {
	BlockBytes int
	// Blocks is the size of the device. A missing file is created and a shorter
	// one grown. Zero takes the size of the file, which must exist.
	Blocks   uint64
	ReadOnly bool
}

// File is a device in a file, whose write cache is the kernel's page cache.
// Reads and writes run on the poller. Syncing and punching holes, which can
// take long, run on a goroutine of the device.
type File struct {
	info Info
	file *os.File
	fd   int
	sync func(fd int) error

	mu      sync.Mutex
	wake    sync.Cond
	backlog []*fileTask
	closing bool
	stopped chan struct{}

	// syncErr is the first failure of a sync. The kernel reports lost writes only once, so we remember.
	syncErr error
	// closeErr is valid once stopped is closed.
	closeErr error
}

// OpenFile returns a device in the file at path, which it locks against other writers.
func OpenFile(path string, options FileOptions) (*File, error) {
	if err := checkGeometry(options.BlockBytes, max(options.Blocks, 1)); err != nil {
		return nil, err
	}
	flags, lock := os.O_RDWR, unix.LOCK_EX
	if options.ReadOnly {
		flags, lock = os.O_RDONLY, unix.LOCK_SH
	} else if options.Blocks > 0 {
		flags |= os.O_CREATE
	}
	file, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return nil, err
	}
	f := &File{file: file, fd: int(file.Fd()), sync: unix.Fdatasync, stopped: make(chan struct{})}
	if err = unix.Flock(f.fd, lock|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = errors.New("the file is in use")
	}
	if err == nil {
		err = f.measure(options)
	}
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	f.wake.L = &f.mu
	go f.work()
	return f, nil
}

func (f *File) measure(options FileOptions) error {
	size, err := f.file.Seek(0, io.SeekEnd) // Unlike Stat, this also measures a block device.
	if err != nil {
		return err
	}
	blockBytes := int64(options.BlockBytes)
	blocks := int64(options.Blocks)
	if blocks == 0 {
		blocks = size / blockBytes
	}
	if blocks == 0 {
		return fmt.Errorf("%d bytes are less than one block", size)
	}
	if size < blocks*blockBytes {
		size = blocks * blockBytes
		if err := f.file.Truncate(size); err != nil {
			return fmt.Errorf("grow to %d bytes: %w", size, err)
		}
	}
	// A hole past the end changes nothing, and shows whether the file system has holes.
	holes := !options.ReadOnly && unix.Fallocate(f.fd, punchHole, size, blockBytes) == nil
	f.info = Info{
		BlockBytes: options.BlockBytes, Blocks: uint64(blocks),
		ReadOnly: options.ReadOnly, WriteCache: !options.ReadOnly, WriteZeroes: holes, Deallocate: holes,
	}
	return nil
}

// Info implements Device.
func (f *File) Info() Info { return f.info }

// Close implements Device. It syncs the file.
func (f *File) Close(ctx context.Context) error {
	f.mu.Lock()
	f.closing = true
	f.mu.Unlock()
	f.wake.Signal()
	select {
	case <-f.stopped:
		return f.closeErr
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (f *File) enqueue(t *fileTask) {
	f.mu.Lock()
	f.backlog = append(f.backlog, t)
	f.mu.Unlock()
	f.wake.Signal()
}

func (f *File) work() {
	defer close(f.stopped)
	var batch []*fileTask
	for {
		f.mu.Lock()
		for len(f.backlog) == 0 && !f.closing {
			f.wake.Wait()
		}
		batch, f.backlog = f.backlog, batch[:0]
		f.mu.Unlock()
		if len(batch) == 0 {
			f.closeErr = errors.Join(f.flush(), f.file.Close())
			return
		}
		f.serve(batch)
	}
}

// serve has one sync serve the whole batch.
func (f *File) serve(batch []*fileTask) {
	durable := false
	for _, t := range batch {
		t.status = writeStatus(t.punch())
		durable = durable || t.durable
	}
	var err error
	if durable {
		err = f.flush()
	}
	for _, t := range batch {
		if t.durable && t.status == nvme.Success {
			t.status = writeStatus(err)
		}
		t.channel.poller.Post(t.served)
	}
}

func (f *File) flush() error {
	if f.syncErr == nil && !f.info.ReadOnly {
		f.syncErr = uninterrupted(func() error { return f.sync(f.fd) })
	}
	return f.syncErr
}

func uninterrupted(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func writeStatus(err error) nvme.Status {
	switch {
	case err == nil:
		return nvme.Success
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
		return nvme.CapacityExceeded | nvme.DoNotRetry
	default:
		return nvme.WriteFault
	}
}
