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
	tr := &vfioTransport{conn: conn, polled: options.Poll}
	if err := tr.attach(ctx, options); err != nil {
		tr.close()
		return nil, err
	}
	return tr, nil
}

func (tr *vfioTransport) attach(ctx context.Context, options Options) (err error) {
	if err := tr.conn.Negotiate(ctx, options.Doorbells != DoorbellsMapped); err != nil {
		return fmt.Errorf("%w (a device serves one host at a time)", err)
	}
	if tr.offer.file, tr.offer.memory.Bytes, err = NewSharedMemory(options.MemoryBytes); err != nil {
		return err
	}
	tr.offer.memory.Address = vfioMemoryAddress
	err = tr.conn.Map(ctx, int(tr.offer.file.Fd()), vfioMemoryAddress, uint64(len(tr.offer.memory.Bytes)), vfio.DMARead|vfio.DMAWrite)
	if err != nil {
		return err
	}
	if options.Doorbells != DoorbellsTrapped {
		if err := tr.mapDoorbells(ctx); err != nil {
			return err
		}
	}
	if options.Doorbells == DoorbellsMapped && tr.bar0 == nil {
		return errors.New("the device offers no doorbell page to map")
	}
	if tr.offer.vectors, err = tr.conn.IRQCount(ctx, vfio.IRQMSIX); err != nil {
		return err
	}
	tr.offer.vectors = min(tr.offer.vectors, msixMaxVectors)
	tr.eventFDs = make([]*os.File, tr.offer.vectors)
	return tr.configure(ctx)
}

func (tr *vfioTransport) mapDoorbells(ctx context.Context) error {
	fd, offset, err := tr.conn.RegionFile(ctx, vfio.RegionBAR0)
	if fd < 0 {
		return err
	}
	defer unix.Close(fd)
	// Mapping from the start of the BAR also suits CPUs whose pages are larger than the registers.
	tr.bar0, err = unix.Mmap(fd, offset, nvme.RegDoorbells+nvme.PageBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map doorbells: %w", err)
	}
	tr.offer.doorbells = view[uint32](tr.bar0[nvme.RegDoorbells:])
	return nil
}

// configure lets the function master the bus and, unless it is polled, send MSI-X interrupts.
func (tr *vfioTransport) configure(ctx context.Context) error {
	err := tr.conn.Write(ctx, vfio.RegionConfig, pciCommand, 2, pciMemorySpace|pciBusMaster|pciDisableINTx)
	if err != nil {
		return err
	}
	at, err := FindCapability(ctx, tr.conn, pciCapabilityMSIX)
	if err != nil {
		return err
	}
	control, err := tr.conn.Read(ctx, vfio.RegionConfig, at+2, 2)
	if err != nil {
		return err
	}
	if control |= msixEnable; tr.polled {
		control &^= msixEnable // An earlier host may have left it on.
	}
	return tr.conn.Write(ctx, vfio.RegionConfig, at+2, 2, control)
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

func (tr *vfioTransport) resources() *resources { return &tr.offer }

func (tr *vfioTransport) read(ctx context.Context, offset uint32, size int) (uint64, error) {
	return tr.conn.Read(ctx, vfio.RegionBAR0, uint64(offset), size)
}

func (tr *vfioTransport) write(ctx context.Context, offset uint32, size int, value uint64) error {
	return tr.conn.Write(ctx, vfio.RegionBAR0, uint64(offset), size, value)
}

func (tr *vfioTransport) notify(index, value uint32) {
	tr.conn.Post(vfio.RegionBAR0, nvme.RegDoorbells+4*uint64(index), value)
}

func (tr *vfioTransport) route(ctx context.Context, vector uint16) error {
	if tr.eventFDs[vector] == nil {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		if err != nil {
			return fmt.Errorf("create eventfd: %w", err)
		}
		tr.eventFDs[vector] = os.NewFile(uintptr(fd), "interrupt")
	}
	fd := int(tr.eventFDs[vector].Fd())
	return tr.conn.SetIRQs(ctx, vfio.IRQDataEventFD|vfio.IRQTrigger, vfio.IRQMSIX, uint32(vector), 1, fd)
}

func (tr *vfioTransport) await(vector uint16, timeout time.Duration) bool {
	fd := tr.eventFDs[vector].Fd()
	fds := [1]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	if n, _ := unix.Poll(fds[:], int(timeout.Milliseconds())); n <= 0 {
		return false
	}
	var count uint64
	_, _, errno := unix.RawSyscall(unix.SYS_READ, fd, uintptr(unsafe.Pointer(&count)), 8)
	return errno == 0
}

func (tr *vfioTransport) reset(ctx context.Context) error {
	if err := tr.conn.Reset(ctx); err != nil {
		return err
	}
	return tr.configure(ctx)
}

func (tr *vfioTransport) err() error { return tr.conn.Err() }

func (tr *vfioTransport) close() {
	tr.conn.Close()
	// Closing one that was never opened is harmless.
	for _, file := range append(tr.eventFDs, tr.offer.file) {
		_ = file.Close()
	}
	_ = unix.Munmap(tr.bar0)
	_ = unix.Munmap(tr.offer.memory.Bytes)
}
