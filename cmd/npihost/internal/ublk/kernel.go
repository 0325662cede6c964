package ublk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/uring"
)

const controlPath = "/dev/ublk-control"

// kernel is the ublk driver. Any goroutine may call it.
type kernel interface {
	// find returns the device with a mark, or nil.
	find(mark uint64) (*deviceInfo, *params, error)
	add(mark uint64, p params) (id uint32, err error)
	// reclaim waits until the last server has let go of a device.
	reclaim(ctx context.Context, id uint32) error
	// open fetches every tag for the calling thread. The port's waits also end when one of the eventfds is signalled.
	open(id uint32, buffers []byte, eventFDs []int) (port, error)
	// start shows a new disk, and may read from it. resume lets the I/O of a reclaimed one go on.
	start(id uint32) error
	resume(id uint32) error
	resize(id uint32, sectors uint64) error
	// writeBack has the kernel write what it caches of a disk, and of the file systems on it.
	writeBack(id uint32) error
	// stop removes the disk, and fails the requests that its server does not have yet. release gives up its number.
	stop(id uint32) error
	release(id uint32) error
}

// linux is the real driver.
type linux struct {
	control  *os.File
	features uint64
}

func openLinux(path string) (*linux, error) {
	const otherwise = `"npihost nbd" serves a volume without ublk`
	control, err := os.OpenFile(path, os.O_RDWR, 0)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf(`this kernel has no ublk, or it is not loaded: %s is missing. Try "modprobe ublk_drv"; %s`, path, otherwise)
	case err != nil:
		return nil, fmt.Errorf("ublk needs root: %w; %s", err, otherwise)
	}
	k := &linux{control: control}
	if err := exchange(k, cmdGetFeatures, anyDevice, &k.features); err != nil {
		_ = control.Close()
		return nil, fmt.Errorf("cannot use ublk, which needs io_uring and Linux 6.12: %w; %s", err, otherwise)
	}
	return k, nil
}

// call runs a command on a ring of its own, since one may block for as long as a disk's I/O does.
func (k *linux) call(number uint32, command controlCommand) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	ring, err := uring.New(1, 0)
	if err != nil {
		return err
	}
	defer ring.Close()
	command.queue = noQueue
	ring.Push(uring.Command(0, int(k.control.Fd()), number, command))
	for {
		if err := ring.Enter(uring.Forever); err != nil {
			return err
		}
		if completion, ok := ring.Pop(); ok {
			return completion.Err()
		}
	}
}

// exchange runs a command that reads or fills a struct.
func exchange[T any](k *linux, number, id uint32, buffer *T) error {
	var pinner runtime.Pinner
	pinner.Pin(buffer)
	defer pinner.Unpin()
	return k.call(number, controlCommand{id: id, length: uint16(unsafe.Sizeof(*buffer)), address: uint64(uintptr(unsafe.Pointer(buffer)))})
}

func (k *linux) find(mark uint64) (*deviceInfo, *params, error) {
	entries, err := os.ReadDir("/sys/class/ublk-char")
	if err != nil {
		return nil, nil, err
	}
	for _, entry := range entries {
		var info deviceInfo
		if _, err := fmt.Sscanf(entry.Name(), "ublkc%d", &info.id); err != nil {
			continue
		}
		switch err := exchange(k, cmdGetInfo, info.id, &info); {
		case errors.Is(err, unix.ENODEV), errors.Is(err, unix.EINVAL): // It has just gone, or is an unprivileged user's.
		case err != nil:
			return nil, nil, fmt.Errorf("inspect %s: %w", entry.Name(), err)
		case info.mark == mark:
			p := params{length: uint32(unsafe.Sizeof(params{}))}
			return &info, &p, exchange(k, cmdGetParams, info.id, &p)
		}
	}
	return nil, nil, nil
}

func (k *linux) add(mark uint64, p params) (uint32, error) {
	info := deviceInfo{
		queues: 1, depth: depth, bufferBytes: bufferBytes, id: anyDevice, mark: mark,
		features: featureRecovery | featureReissue | featureIoctlEncode | k.features&featureUpdateSize,
	}
	if err := exchange(k, cmdAdd, anyDevice, &info); err != nil {
		return 0, fmt.Errorf("add a ublk device: %w", err)
	}
	p.length = uint32(unsafe.Sizeof(p))
	if err := exchange(k, cmdSetParams, info.id, &p); err != nil {
		return 0, errors.Join(fmt.Errorf("describe the disk to the kernel: %w", err), k.release(info.id))
	}
	return info.id, nil
}

func (k *linux) reclaim(ctx context.Context, id uint32) error {
	for {
		err := k.call(cmdStartRecovery, controlCommand{id: id})
		if errors.Is(err, unix.EINVAL) {
			// Some kernels refuse a second start, after a server that died during its own recovery.
			var info deviceInfo
			if exchange(k, cmdGetInfo, id, &info) == nil && info.state == stateQuiesced {
				return nil
			}
		}
		if !errors.Is(err, unix.EBUSY) {
			return err
		}
		if err := sleep(ctx, 20*time.Millisecond); err != nil {
			return err
		}
	}
}

func (k *linux) start(id uint32) error {
	return k.call(cmdStart, controlCommand{id: id, data: uint64(os.Getpid())})
}

func (k *linux) resume(id uint32) error {
	return k.call(cmdEndRecovery, controlCommand{id: id, data: uint64(os.Getpid())})
}

func (k *linux) resize(id uint32, sectors uint64) error {
	if k.features&featureUpdateSize == 0 {
		return errors.New("this kernel cannot resize a ublk disk. Unmount it, then stop and start npihost")
	}
	return k.call(cmdUpdateSize, controlCommand{id: id, data: sectors})
}

// writeBack leaves the waiting to another process. A thread that waits for a disk cannot be killed, so one of our own
// would keep a dying server from letting go of that disk.
func (k *linux) writeBack(id uint32) error {
	partitions, _ := filepath.Glob(diskPath(id) + "p*")
	output, err := exec.Command("blockdev", append([]string{"--flushbufs", diskPath(id)}, partitions...)...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("write back what is cached of %s: %w %s", diskPath(id), err, bytes.TrimSpace(output))
	}
	return nil
}

func (k *linux) stop(id uint32) error { return k.call(cmdStop, controlCommand{id: id}) }

// release does not wait for the disk's users to close it. Until they have, the kernel gives its number to no other.
func (k *linux) release(id uint32) error { return k.call(cmdDeleteAsync, controlCommand{id: id}) }

func diskPath(id uint32) string { return fmt.Sprint("/dev/ublkb", id) }

func sleep(ctx context.Context, length time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(length):
		return nil
	}
}
