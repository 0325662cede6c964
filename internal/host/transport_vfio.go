package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host/vfio"
	"github.com/npid-project/npid/nvme"
)

// vfioMemoryAddress needs more than 32 bits, so that a device that drops some is caught.
const vfioMemoryAddress = 1 << 32

// PCI configuration space.
const (
	pciCommand        = 0x04
	pciCapabilities   = 0x34
	pciMemorySpace    = 1 << 1
	pciBusMaster      = 1 << 2
	pciDisableINTx    = 1 << 10
	pciCapabilityMSIX = 0x11
	msixEnable        = 1 << 15
	msixMaxVectors    = 2048
)

type vfioTransport struct {
	offer    resources
	conn     *vfio.Conn
	polled   bool
	bar0     []byte
	eventFDs []*os.File // by vector
}

func dialVFIO(ctx context.Context, path string, options Options) (transport, error) {
	conn, err := vfio.Dial(ctx, path, options.Timeout)
	if err != nil {
		return nil, err
	}
	l := &vfioTransport{conn: conn, polled: options.Poll}
	if err := l.attach(ctx, options); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

func (l *vfioTransport) attach(ctx context.Context, options Options) (err error) {
	if err := l.conn.Negotiate(ctx, options.Doorbells != DoorbellsMapped); err != nil {
		return fmt.Errorf("%w (a device serves one host at a time)", err)
	}
	if l.offer.file, l.offer.memory.Bytes, err = NewSharedMemory(options.MemoryBytes); err != nil {
		return err
	}
	l.offer.memory.Address = vfioMemoryAddress
	err = l.conn.Map(ctx, int(l.offer.file.Fd()), vfioMemoryAddress, uint64(len(l.offer.memory.Bytes)), vfio.DMARead|vfio.DMAWrite)
	if err != nil {
		return err
	}
	if options.Doorbells != DoorbellsTrapped {
		if err := l.mapDoorbells(ctx); err != nil {
			return err
		}
	}
	if options.Doorbells == DoorbellsMapped && l.bar0 == nil {
		return errors.New("the device offers no doorbell page to map")
	}
	if l.offer.vectors, err = l.conn.IRQCount(ctx, vfio.IRQMSIX); err != nil {
		return err
	}
	l.offer.vectors = min(l.offer.vectors, msixMaxVectors)
	l.eventFDs = make([]*os.File, l.offer.vectors)
	return l.configure(ctx)
}

func (l *vfioTransport) mapDoorbells(ctx context.Context) error {
	fd, offset, err := l.conn.RegionFile(ctx, vfio.RegionBAR0)
	if fd < 0 {
		return err
	}
	defer unix.Close(fd)
	// Mapping from the start of the BAR also suits CPUs whose pages are larger than the registers.
	l.bar0, err = unix.Mmap(fd, offset, nvme.RegDoorbells+nvme.PageBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map doorbells: %w", err)
	}
	l.offer.doorbells = view[uint32](l.bar0[nvme.RegDoorbells:])
	return nil
}

// configure lets the function master the bus and, unless it is polled, send MSI-X interrupts.
func (l *vfioTransport) configure(ctx context.Context) error {
	err := l.conn.Write(ctx, vfio.RegionConfig, pciCommand, 2, pciMemorySpace|pciBusMaster|pciDisableINTx)
	if err != nil {
		return err
	}
	at, err := FindCapability(ctx, l.conn, pciCapabilityMSIX)
	if err != nil {
		return err
	}
	control, err := l.conn.Read(ctx, vfio.RegionConfig, at+2, 2)
	if err != nil {
		return err
	}
	if control |= msixEnable; l.polled {
		control &^= msixEnable // An earlier host may have left it on.
	}
	return l.conn.Write(ctx, vfio.RegionConfig, at+2, 2, control)
}

// FindCapability returns the offset of a capability in PCI configuration space.
func FindCapability(ctx context.Context, conn *vfio.Conn, id uint8) (uint64, error) {
	const mostCapabilities = 48
	at, err := conn.Read(ctx, vfio.RegionConfig, pciCapabilities, 1)
	for i := 0; err == nil && at != 0 && i < mostCapabilities; i++ {
		var header uint64
		if header, err = conn.Read(ctx, vfio.RegionConfig, at, 2); err == nil && uint8(header) == id {
			return at, nil
		}
		at = header >> 8
	}
	if err == nil {
		err = fmt.Errorf("the device has no PCI capability %#x", id)
	}
	return 0, err
}

func (l *vfioTransport) resources() *resources { return &l.offer }

func (l *vfioTransport) read(ctx context.Context, offset uint32, size int) (uint64, error) {
	return l.conn.Read(ctx, vfio.RegionBAR0, uint64(offset), size)
}

func (l *vfioTransport) write(ctx context.Context, offset uint32, size int, value uint64) error {
	return l.conn.Write(ctx, vfio.RegionBAR0, uint64(offset), size, value)
}

func (l *vfioTransport) notify(index, value uint32) {
	l.conn.Post(vfio.RegionBAR0, nvme.RegDoorbells+4*uint64(index), value)
}

func (l *vfioTransport) route(ctx context.Context, vector uint16) error {
	if l.eventFDs[vector] == nil {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		if err != nil {
			return fmt.Errorf("create eventfd: %w", err)
		}
		l.eventFDs[vector] = os.NewFile(uintptr(fd), "interrupt")
	}
	fd := int(l.eventFDs[vector].Fd())
	return l.conn.SetIRQs(ctx, vfio.IRQDataEventFD|vfio.IRQTrigger, vfio.IRQMSIX, uint32(vector), 1, fd)
}

func (l *vfioTransport) await(vector uint16, timeout time.Duration) bool {
	fd := l.eventFDs[vector].Fd()
	fds := [1]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	if n, _ := unix.Poll(fds[:], int(timeout.Milliseconds())); n <= 0 {
		return false
	}
	var count uint64
	_, _, errno := unix.RawSyscall(unix.SYS_READ, fd, uintptr(unsafe.Pointer(&count)), 8)
	return errno == 0
}

func (l *vfioTransport) reset(ctx context.Context) error {
	if err := l.conn.Reset(ctx); err != nil {
		return err
	}
	return l.configure(ctx)
}

func (l *vfioTransport) err() error { return l.conn.Err() }

func (l *vfioTransport) close() {
	l.conn.Close()
	// Closing one that was never opened is harmless.
	for _, file := range append(l.eventFDs, l.offer.file) {
		_ = file.Close()
	}
	_ = unix.Munmap(l.bar0)
	_ = unix.Munmap(l.offer.memory.Bytes)
}
