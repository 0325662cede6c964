package ublk

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestLayouts(t *testing.T) {
	var info deviceInfo
	var p params
	got := [...]uintptr{
		unsafe.Sizeof(controlCommand{}), unsafe.Sizeof(queueCommand{}), unsafe.Sizeof(request{}),
		unsafe.Sizeof(info), unsafe.Offsetof(info.id), unsafe.Offsetof(info.features), unsafe.Offsetof(info.mark),
		unsafe.Offsetof(p.maxSectors), unsafe.Offsetof(p.sectors), unsafe.Offsetof(p.discardGranularity), unsafe.Offsetof(p.maxDiscardSegments),
	}
	if want := [...]uintptr{32, 16, 24, 64, 12, 24, 32, 16, 24, 44, 56}; got != want {
		t.Errorf("sizes and offsets are %v, want %v", got, want)
	}
}

func TestWithoutUblkItNamesNBD(t *testing.T) {
	_, err := openLinux(filepath.Join(t.TempDir(), "ublk-control"))
	if err == nil || !strings.Contains(err.Error(), "has no ublk") || !strings.Contains(err.Error(), "npihost nbd") {
		t.Errorf("got %v", err)
	}
}

// fakeKernel stands in for the driver. Like it, it gives the lowest free number, and reissues what a server left unanswered.
type fakeKernel struct {
	mu      sync.Mutex
	devices [8]*fakeDevice
	// duringStart is what the kernel does with a disk before start returns.
	duringStart func(*fakeDevice)
}

type fakeDevice struct {
	kernel  *fakeKernel
	info    deviceInfo
	params  params
	port    *fakePort
	stopped bool
	waiting []*fakeIO
}

type fakeIO struct {
	request
	data   []byte
	result chan int32
}

type fakePort struct {
	device  *fakeDevice
	buffers []byte
	bell    int
	fds     []unix.PollFd
	tags    [depth]*fakeIO
}

const stateLive = 1

func (k *fakeKernel) locked(do func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	do()
}

func (k *fakeKernel) change(id uint32, do func(*fakeDevice)) error {
	k.locked(func() {
		do(k.devices[id])
		k.devices[id].ring()
	})
	return nil
}

func (k *fakeKernel) find(mark uint64) (info *deviceInfo, p *params, err error) {
	k.locked(func() {
		for _, d := range k.devices {
			if d != nil && d.info.mark == mark {
				info, p = new(d.info), new(d.params)
			}
		}
	})
	return info, p, nil
}

func (k *fakeKernel) add(mark uint64, p params) (id uint32, err error) {
	k.locked(func() {
		id = uint32(slices.Index(k.devices[:], nil))
		k.devices[id] = &fakeDevice{kernel: k, params: p, info: deviceInfo{queues: 1, depth: depth, bufferBytes: bufferBytes, id: id, mark: mark}}
	})
	return id, nil
}

func (k *fakeKernel) reclaim(context.Context, uint32) error { return nil }

func (k *fakeKernel) open(id uint32, buffers []byte, eventFDs []int) (port, error) {
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	p := &fakePort{buffers: buffers, bell: bell}
	for _, fd := range append(eventFDs, bell) {
		p.fds = append(p.fds, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	}
	return p, errors.Join(err, k.change(id, func(d *fakeDevice) { d.port, p.device = p, d }))
}

func (k *fakeKernel) start(id uint32) error {
	var device *fakeDevice
	err := k.change(id, func(d *fakeDevice) { d.info.state, device = stateLive, d })
	if k.duringStart != nil {
		k.duringStart(device)
	}
	return err
}

func (k *fakeKernel) resume(id uint32) error {
	return k.change(id, func(d *fakeDevice) { d.info.state = stateLive })
}

func (k *fakeKernel) resize(id uint32, sectors uint64) error {
	return k.change(id, func(d *fakeDevice) { d.params.sectors = sectors })
}

func (k *fakeKernel) writeBack(uint32) error { return nil }

func (k *fakeKernel) stop(id uint32) error {
	return k.change(id, func(d *fakeDevice) {
		d.info.state, d.stopped = stateDead, true
		d.failWaiting()
	})
}

func (k *fakeKernel) release(id uint32) error {
	k.locked(func() { k.devices[id] = nil })
	return nil
}

func (d *fakeDevice) failWaiting() {
	for _, io := range d.waiting {
		io.result <- -int32(unix.EIO)
	}
	d.waiting = nil
}

func (d *fakeDevice) ring() {
	if d.port != nil {
		_, _ = unix.Write(d.port.bell, []byte{1, 7: 0})
	}
}

// submit starts a request on the sectors that data would fill.
func (d *fakeDevice) submit(opFlags uint32, sector uint64, data []byte) <-chan int32 {
	io := &fakeIO{request{opFlags: opFlags, firstSector: sector, sectors: uint32(len(data) >> sectorShift)}, data, make(chan int32, 1)}
	d.kernel.locked(func() {
		if d.waiting = append(d.waiting, io); d.stopped {
			d.failWaiting()
		}
		d.ring()
	})
	return io.result
}

func (p *fakePort) commit(tag int, result int32) {
	io := p.tags[tag]
	if p.tags[tag] = nil; io.opFlags&opMask == opRead && result > 0 {
		copy(io.data[:result], p.buffers[tag*bufferBytes:])
	}
	io.result <- result
}

func (p *fakePort) wait(timeout time.Duration, arrived func(int, request)) (err error) {
	d := p.device
	d.kernel.locked(func() {
		if d.stopped {
			err = errStopped
		}
		for tag := range p.tags {
			if p.tags[tag] == nil && len(d.waiting) > 0 && d.info.state == stateLive {
				p.tags[tag], d.waiting, timeout = d.waiting[0], d.waiting[1:], 0
				if p.tags[tag].opFlags&opMask == opWrite {
					copy(p.buffers[tag*bufferBytes:], p.tags[tag].data)
				}
				arrived(tag, p.tags[tag].request)
			}
		}
	})
	var limit *unix.Timespec
	if timeout >= 0 {
		limit = new(unix.NsecToTimespec(int64(timeout)))
	}
	if err != nil {
		return err
	}
	if n, _ := unix.Ppoll(p.fds, limit, nil); n > 0 {
		for _, fd := range p.fds {
			if fd.Revents != 0 {
				_, _ = unix.Read(int(fd.Fd), make([]byte, 8))
			}
		}
	}
	return nil
}

func (p *fakePort) close() {
	d := p.device
	d.kernel.locked(func() {
		for _, io := range p.tags {
			if io != nil {
				d.waiting = append(d.waiting, io)
			}
		}
		if d.port = nil; d.stopped {
			d.failWaiting()
		} else if d.info.state == stateLive {
			d.info.state = stateQuiesced
		}
	})
	_ = unix.Close(p.bell)
}
