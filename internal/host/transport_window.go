package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/windowfile"
	"github.com/npid-project/npid/nvme"
)

// Errors of a window that cannot be reached.
var (
	ErrWindowBusy   = errors.New("another host has the window")
	ErrWindowClosed = errors.New("the daemon does not serve the window")

	errStaleWindow = errors.New("the daemon has offered no fresh window")
)

type windowTransport struct {
	offer   resources
	timeout time.Duration
	bell    int
	mapping []byte
	control *windowfile.Control
	seen    [windowfile.MaxVectors]uint32

	requestMu sync.Mutex
	sequence  uint32
}

// dialWindow waits out the moment between one host's leaving and the daemon's next offer.
func dialWindow(ctx context.Context, path string, options Options) (transport, error) {
	const (
		retryInterval = 10 * time.Millisecond
		// Another host that is waiting as we are holds the lock for an instant.
		busyAttempts = 10
	)
	for start, busy := time.Now(), 0; ; time.Sleep(retryInterval) {
		tr := &windowTransport{timeout: options.Timeout, bell: -1}
		err := tr.attach(ctx, path)
		if err == nil {
			return tr, nil
		}
		tr.close()
		if errors.Is(err, ErrWindowBusy) {
			busy++
		}
		retry := errors.Is(err, errStaleWindow) || errors.Is(err, ErrWindowBusy) && busy < busyAttempts
		if !retry || ctx.Err() != nil || time.Since(start) > options.Timeout {
			return nil, err
		}
	}
}

func (tr *windowTransport) attach(ctx context.Context, path string) error {
	bellInode, err := tr.takeBell(path + windowfile.BellSuffix)
	if err != nil {
		return err
	}
	if err := tr.takeWindow(path, bellInode); err != nil {
		return err
	}
	err = tr.request(ctx, windowfile.OpNone, 0, 0, 0)
	if errors.Is(err, ErrWindowClosed) {
		return errStaleWindow
	}
	return err
}

// takeBell opens and locks the FIFO. The daemon learns that we have gone when it closes.
func (tr *windowTransport) takeBell(path string) (inode uint64, err error) {
	tr.bell, err = unix.Open(path, unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENXIO) {
		return 0, ErrWindowClosed
	} else if err != nil {
		return 0, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	var stat unix.Stat_t
	if err := unix.Fstat(tr.bell, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFIFO {
		return 0, fmt.Errorf("%s is not a FIFO", path)
	}
	if err = unix.Flock(tr.bell, unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = ErrWindowBusy
	}
	return stat.Ino, err
}

func (tr *windowTransport) takeWindow(path string, bellInode uint64) (err error) {
	if tr.offer.file, err = os.OpenFile(path, os.O_RDWR, 0); err != nil {
		return err
	}
	info, err := tr.offer.file.Stat()
	if err != nil {
		return err
	}
	if info.Size() <= windowfile.ControlBytes {
		return errStaleWindow
	}
	tr.mapping, err = unix.Mmap(int(tr.offer.file.Fd()), 0, int(info.Size()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map the window: %w", err)
	}
	tr.control = windowfile.At(tr.mapping)
	h := &tr.control.Header
	intact := string(h.Magic[:]) == windowfile.Magic
	if intact && h.Version != windowfile.Version {
		return fmt.Errorf("the window's layout is version %d, and this driver knows version %d", h.Version, windowfile.Version)
	}
	intact = intact && h.BellInode == bellInode && h.MemoryBytes == uint64(info.Size()-windowfile.ControlBytes)
	if !intact || !h.State.CompareAndSwap(windowfile.StateOffered, windowfile.StateTaken) {
		return errStaleWindow
	}
	tr.offer.memory = Buffer{Address: windowfile.ControlBytes, Bytes: tr.mapping[windowfile.ControlBytes:]}
	tr.offer.vectors = int(min(h.Vectors, windowfile.MaxVectors))
	tr.offer.doorbells, tr.offer.eventIndexes = view[uint32](tr.control.Doorbells[:]), view[uint32](tr.control.EventIndexes[:])
	return nil
}

// request has the daemon carry out one operation. It cannot be withdrawn, so the next waits for it.
func (tr *windowTransport) request(ctx context.Context, operation, offset, size uint32, value uint64) error {
	tr.requestMu.Lock()
	defer tr.requestMu.Unlock()
	if err := tr.awaitDone(ctx); err != nil {
		return err
	}
	r := &tr.control.Request
	r.Operation.Store(operation)
	r.Offset.Store(offset)
	r.Size.Store(size)
	r.Value.Store(value)
	tr.sequence++
	r.Sequence.Store(tr.sequence)
	tr.ringBell(windowfile.BellRequest)
	return tr.awaitDone(ctx)
}

func (tr *windowTransport) awaitDone(ctx context.Context) error {
	start := time.Now()
	for done := tr.control.Done.Count.Load(); done != tr.sequence; done = tr.control.Done.Await(done, waitSlice) {
		if err := errors.Join(ctx.Err(), tr.err()); err != nil {
			return err
		}
		if time.Since(start) > tr.timeout {
			return fmt.Errorf("%w (%v)", ErrTimeout, tr.timeout)
		}
	}
	return nil
}

// ringBell waits if the FIFO is full. Any other failure shows in err.
func (tr *windowTransport) ringBell(message byte) {
	for {
		if _, err := unix.Write(tr.bell, []byte{message}); !errors.Is(err, unix.EAGAIN) {
			return
		}
		fds := [1]unix.PollFd{{Fd: int32(tr.bell), Events: unix.POLLOUT}}
		if n, _ := unix.Poll(fds[:], int(tr.timeout.Milliseconds())); n == 0 {
			return
		}
	}
}

func (tr *windowTransport) resources() *resources { return &tr.offer }

func checkRegister(offset uint32, size int) error {
	if size != 4 && size != 8 || offset%4 != 0 || offset > nvme.RegDoorbells-uint32(size) {
		return fmt.Errorf("the window has no register of %d bytes at %#x", size, offset)
	}
	return nil
}

func (tr *windowTransport) read(_ context.Context, offset uint32, size int) (uint64, error) {
	if err := errors.Join(checkRegister(offset, size), tr.err()); err != nil {
		return 0, err
	}
	value := uint64(tr.control.Registers[offset/4].Load())
	if size == 8 {
		value |= uint64(tr.control.Registers[offset/4+1].Load()) << 32
	}
	return value, nil
}

func (tr *windowTransport) write(ctx context.Context, offset uint32, size int, value uint64) error {
	if err := checkRegister(offset, size); err != nil {
		return err
	}
	return tr.request(ctx, windowfile.OpWrite, offset, uint32(size), value)
}

func (tr *windowTransport) notify(index, _ uint32) { tr.ringBell(byte(index)) }

func (tr *windowTransport) route(context.Context, uint16) error { return nil }

func (tr *windowTransport) await(vector uint16, timeout time.Duration) bool {
	before := tr.seen[vector]
	tr.seen[vector] = tr.control.Interrupts[vector].Await(before, timeout)
	return tr.seen[vector] != before
}

func (tr *windowTransport) reset(ctx context.Context) error {
	return tr.request(ctx, windowfile.OpReset, 0, 0, 0)
}

// err is nil while the daemon restarts, for the FIFO's other end is then kept open for it.
func (tr *windowTransport) err() error {
	fds := [1]unix.PollFd{{Fd: int32(tr.bell)}}
	if n, _ := unix.Poll(fds[:], 0); n > 0 || tr.control.Header.State.Load() == windowfile.StateRevoked {
		return ErrWindowClosed
	}
	return nil
}

func (tr *windowTransport) close() {
	// Closing one that was never opened is harmless.
	_ = unix.Munmap(tr.mapping)
	_ = tr.offer.file.Close()
	_ = unix.Close(tr.bell)
}
