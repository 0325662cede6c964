package host

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"sync"

	"github.com/npid-project/npid/internal/host/vfio"
	"github.com/npid-project/npid/nvme"
)

const (
	adminDepth = 31
	// mostQueues is how many I/O queues have their doorbells in one page.
	mostQueues = nvme.PageBytes/8 - 1
)

// Controller is an NVMe controller, as its host sees it.
type Controller struct {
	options   Options
	transport transport
	virtio    *virtioTransport // nil for NVMe
	offer     *resources
	arena     *arena
	closing   sync.Once

	// Enable sets these.
	capabilities uint64
	identity     nvme.IdentifyController
	admin        *sharedQueue
	maxQueues    int
	shadow       Buffer // a page of doorbells and a page of event indexes
	shadowed     bool

	mu     sync.Mutex
	queues map[uint16]*Queue
}

// Open attaches to a function and enables its controller. The path is a
// vfio-user socket, a window, a vhost-user socket whose name starts with
// "vhost", or the directory that holds one of them.
func Open(ctx context.Context, path string, options Options) (*Controller, error) {
	options.MemoryBytes = cmp.Or(options.MemoryBytes, defaultMemoryBytes)
	options.Timeout = cmp.Or(options.Timeout, defaultTimeout)
	options.Poll = options.Poll || options.Doorbells == DoorbellsMapped
	if socket, ok := virtioSocket(path); ok {
		return openVirtio(ctx, socket, options)
	}
	l, err := dial(ctx, path, options)
	if err != nil {
		return nil, fmt.Errorf("attach to %s: %w", path, err)
	}
	c := newController(l, options)
	if !options.Disabled {
		if err := c.Enable(ctx); err != nil {
			c.Abandon()
			return nil, fmt.Errorf("enable %s: %w", path, err)
		}
	}
	return c, nil
}

func newController(l transport, options Options) *Controller {
	offer := l.resources()
	return &Controller{options: options, transport: l, offer: offer, arena: newArena(offer.memory), queues: map[uint16]*Queue{}}
}

// Enable brings the controller up, from any state. Queues made earlier are gone.
func (c *Controller) Enable(ctx context.Context) (err error) {
	if c.capabilities, err = c.ReadRegister(ctx, nvme.RegCAP, 8); err != nil {
		return err
	}
	if c.capabilities>>nvme.CAPStrideShift&0xf != 0 || c.capabilities>>nvme.CAPMinPageShift&0xf != 0 {
		return fmt.Errorf("CAP %#x: the driver needs packed doorbells and 4 KiB pages", c.capabilities)
	}
	if err := c.Disable(ctx); err != nil {
		return err
	}
	if err := c.startAdminQueue(ctx); err != nil {
		return err
	}
	if err := c.identify(ctx, nvme.CNSController, 0, &c.identity); err != nil {
		return err
	}
	if err := c.negotiateQueues(ctx); err != nil {
		return err
	}
	return c.shadowDoorbells(ctx)
}

func (c *Controller) startAdminQueue(ctx context.Context) error {
	q, err := c.allocQueue(ctx, 0, adminDepth)
	if err != nil {
		return err
	}
	c.admin = share(q)
	for _, w := range []struct {
		offset uint32
		size   int
		value  uint64
	}{
		{nvme.RegAQA, 4, adminDepth<<16 | adminDepth},
		{nvme.RegASQ, 8, q.SQ.Memory.Address},
		{nvme.RegACQ, 8, q.CQ.Memory.Address},
		{nvme.RegCC, 4, uint64(nvme.CCEntrySizes | nvme.CCEnable)},
	} {
		if err := c.WriteRegister(ctx, w.offset, w.size, w.value); err != nil {
			return err
		}
	}
	return c.AwaitStatus(ctx, nvme.CSTSReady, nvme.CSTSReady)
}

func (c *Controller) negotiateQueues(ctx context.Context) error {
	const want = mostQueues - 1 // counted from zero
	granted, err := c.Admin(ctx, nvme.Command{
		Opcode: nvme.AdminSetFeatures, CDW10: uint32(nvme.FeatureNumberOfQueues), CDW11: want<<16 | want,
	}, nil)
	if err != nil {
		return fmt.Errorf("set the number of queues: %w", err)
	}
	c.maxQueues = int(min(uint16(granted.Result), uint16(granted.Result>>16), want)) + 1
	return nil
}

func (c *Controller) shadowDoorbells(ctx context.Context) (err error) {
	if c.options.Doorbells != DoorbellsAuto || c.offer.doorbells != nil || c.identity.OACS&nvme.OACSDoorbellBuffer == 0 {
		return nil
	}
	if c.shadow, err = c.Alloc(2 * nvme.PageBytes); err != nil {
		return err
	}
	command := nvme.Command{Opcode: nvme.AdminDoorbellBufferConfig, PRP1: c.shadow.Address, PRP2: c.shadow.Address + nvme.PageBytes}
	if _, err := c.Admin(ctx, command, nil); err != nil {
		return fmt.Errorf("configure shadow doorbells: %w", err)
	}
	c.shadowed = true
	return nil
}

// Disable clears CC.EN and waits until the controller has let go of all queues and buffers.
func (c *Controller) Disable(ctx context.Context) error {
	if err := c.WriteRegister(ctx, nvme.RegCC, 4, 0); err != nil {
		return err
	}
	if err := c.AwaitStatus(ctx, nvme.CSTSReady, 0); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, q := range c.queues {
		c.Free(q.memory)
	}
	clear(c.queues)
	if c.admin != nil {
		c.admin.retire()
		c.Free(c.admin.queue.memory)
	}
	c.Free(c.shadow)
	c.admin, c.shadow, c.shadowed = nil, Buffer{}, false
	return nil
}

// ResetFunction resets the whole PCIe function, as a reboot does. Call Enable next.
func (c *Controller) ResetFunction(ctx context.Context) error { return c.transport.reset(ctx) }

// Shutdown tells the controller to prepare for loss of power, and waits until it has.
func (c *Controller) Shutdown(ctx context.Context) error {
	err := c.WriteRegister(ctx, nvme.RegCC, 4, uint64(nvme.CCEntrySizes|nvme.CCEnable|nvme.CCShutdownNormal))
	if err != nil {
		return err
	}
	return c.AwaitStatus(ctx, nvme.CSTSShutdownMask, nvme.CSTSShutdownComplete)
}

// Close shuts an enabled controller down, and detaches whether or not that works.
func (c *Controller) Close(ctx context.Context) error {
	defer c.Abandon()
	if c.virtio != nil {
		return c.closeVirtqueues(ctx)
	}
	if c.admin == nil {
		return nil
	}
	return c.Shutdown(ctx)
}

// Abandon detaches without shutting the controller down, like a host that crashes. It may be called again.
func (c *Controller) Abandon() {
	c.closing.Do(func() {
		c.admin = nil
		c.transport.close()
	})
}

// ReadRegister reads 4 or 8 bytes of BAR0.
func (c *Controller) ReadRegister(ctx context.Context, offset uint32, size int) (uint64, error) {
	return c.transport.read(ctx, offset, size)
}

// WriteRegister writes 4 or 8 bytes of BAR0, and waits until the device has them.
func (c *Controller) WriteRegister(ctx context.Context, offset uint32, size int, value uint64) error {
	return c.transport.write(ctx, offset, size, value)
}

// Identity is the controller's Identify data, as Enable read it.
func (c *Controller) Identity() *nvme.IdentifyController { return &c.identity }

// MaxQueues is the number of I/O queues that the controller allows.
func (c *Controller) MaxQueues() int { return c.maxQueues }

// MaxDepth is the most commands that a queue can hold.
func (c *Controller) MaxDepth() int {
	return min(int(c.capabilities&nvme.CAPMaxEntriesMask), maxDepth)
}

// MaxTransferBytes is the most data that one command can carry.
func (c *Controller) MaxTransferBytes() int {
	if c.identity.MDTS == 0 {
		return maxTransferBytes
	}
	return min(nvme.PageBytes<<min(c.identity.MDTS, 16), maxTransferBytes)
}

// VFIO returns the vfio-user connection, or nil for a window.
func (c *Controller) VFIO() *vfio.Conn {
	if l, ok := c.transport.(*vfioTransport); ok {
		return l.conn
	}
	return nil
}

// Memory returns all DMA memory, and the file whose end it is.
func (c *Controller) Memory() (Buffer, *os.File) { return c.offer.memory, c.offer.file }
