package tcp

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/npid-project/npid/nvme"
)

const (
	controllerTypeDiscovery = 2
	healthWarnings          = 0xff // the events that need no bit in OAES
	keepAliveGranularity    = 100 * time.Millisecond
	readyTimeoutUnit        = 500 * time.Millisecond
)

// setUp initializes the controller on a new admin connection (NVMe 2.1, 3.5.2). Its commands need no context,
// because cancelling Connect closes the connection.
func (c *Controller) setUp(bc *blockingConn) error {
	ctx := context.Background()
	c.admin = bc
	limitUnacknowledged(bc.raw, c.options.KeepAlive)
	if c.isDiscovery() { // It has no writes to cut off, and some discovery services do not survive a reset.
		setLinger(bc.raw, lingerInBackground)
	}
	connected := time.Now()
	if err := c.connectAdmin(); err != nil {
		return err
	}
	bc.serve()
	if err := c.enable(ctx); err != nil {
		return err
	}
	go c.keepAlive(connected)
	if err := c.identify(ctx); err != nil {
		return err
	}
	if !c.isDiscovery() {
		if err := c.prepareQueues(ctx); err != nil {
			return err
		}
		if err := c.enableRetryDelays(ctx); err != nil {
			return err
		}
	}
	c.targetKeepAlive.Store(int64(c.info.KeepAlive))
	defer c.connected.Store(true)
	return c.requestEvents(ctx)
}

func (c *Controller) isDiscovery() bool {
	return c.options.SubNQN == nvme.DiscoveryNQN || c.info.Identify.CNTRLTYPE == controllerTypeDiscovery
}

func (c *Controller) connectAdmin() (err error) {
	o, info := &c.options, &c.info
	info.HeaderDigest, info.DataDigest, info.TLS = c.admin.tx.HeaderDigest, c.admin.tx.DataDigest, o.TLS != nil
	if info.ID, info.Authenticated, err = c.admin.connect(o, nvme.AnyController, 0, adminDepth); err != nil {
		return err
	}
	if o.Auth != nil && o.Auth.TwoWay() && !info.Authenticated {
		return fmt.Errorf("%w: a controller secret is set, but the target does not authenticate", ErrAuthentication)
	}
	return nil
}

// enable sets CC.EN, and waits for CSTS.RDY for at least CAP.TO (NVMe 1.4, 3.1.1 and 3.1.5).
func (c *Controller) enable(ctx context.Context) error {
	capabilities, err := c.execute(ctx, "read the controller's capabilities", propertyGet(nvme.RegCAP), nil)
	if err != nil {
		return err
	}
	c.info.QueueDepth = min(c.options.QueueDepth, int(capabilities&nvme.CAPMaxEntriesMask))
	c.pageShift = uint(capabilities >> nvme.CAPMinPageShift & 0xf)
	if _, err := c.execute(ctx, "enable the controller", propertySet(nvme.RegCC, c.configuration()), nil); err != nil {
		return err
	}
	timeout := max(time.Duration(uint8(capabilities>>nvme.CAPTimeoutShift))*readyTimeoutUnit, c.options.AdminTimeout)
	return c.awaitStatus(ctx, "enabling the controller", timeout, nvme.CSTSReady, nvme.CSTSReady)
}

// configuration is the value of CC while the controller is enabled.
func (c *Controller) configuration() uint32 {
	const pageSizeShift = 7
	return nvme.CCEnable | nvme.CCEntrySizes | uint32(c.pageShift)<<pageSizeShift
}

// identify reads Identify Controller, and applies its MDTS and KAS (NVMe 1.4, 5.15.2.2).
func (c *Controller) identify(ctx context.Context) error {
	id := &c.info.Identify
	data, err := c.identifyData(ctx, nvme.CNSController, 0)
	if err == nil {
		err = nvme.Unmarshal(data, id)
	}
	if err != nil {
		return err
	}
	if name := nvme.Text(id.SUBNQN[:]); name != c.options.SubNQN && !c.isDiscovery() {
		return fmt.Errorf("%w: it calls itself %q", ErrNoSubsystem, name)
	}
	c.info.MaxTransferBytes = maxTransferBytes
	if id.MDTS != 0 {
		c.info.MaxTransferBytes = min(maxTransferBytes, nvme.PageBytes<<min(uint(id.MDTS)+c.pageShift, 16))
	}
	c.info.KeepAlive = c.options.KeepAlive
	if unit := time.Duration(id.KAS) * keepAliveGranularity; unit > 0 {
		c.info.KeepAlive = (c.info.KeepAlive + unit - 1) / unit * unit
	}
	return nil
}

func (c *Controller) prepareQueues(ctx context.Context) error {
	if limit := int(c.info.Identify.MAXCMD); limit != 0 {
		c.info.QueueDepth = min(c.info.QueueDepth, limit)
	}
	if c.info.QueueDepth == 0 {
		return errors.New("the controller's queues hold no command")
	}
	// Both counts start from zero (NVMe 1.4, 5.21.1.7).
	wanted := uint32(c.options.Queues - 1)
	granted, err := c.execute(ctx, "set the number of queues", setFeature(nvme.FeatureNumberOfQueues, wanted<<16|wanted), nil)
	if err != nil {
		return err
	}
	c.info.Queues = int(min(uint16(wanted), uint16(granted), uint16(granted>>16))) + 1

	// The target may have raised the keep-alive timeout to its own minimum. Some targets refuse to report it.
	get := nvme.Command{Opcode: nvme.AdminGetFeatures, CDW10: uint32(nvme.FeatureKeepAliveTimer)}
	milliseconds, err := c.execute(ctx, "read the keep-alive timeout", get, nil)
	if err == nil {
		c.info.KeepAlive = max(c.info.KeepAlive, time.Duration(uint32(milliseconds))*time.Millisecond)
	} else if !isRefusal(err) {
		return err
	}
	return nil
}

func setFeature(feature uint8, value uint32) nvme.Command {
	return nvme.Command{Opcode: nvme.AdminSetFeatures, CDW10: uint32(feature), CDW11: value}
}

// requestEvents enables the wanted asynchronous events that the target supports (NVMe 1.4, 5.21.1.11).
func (c *Controller) requestEvents(ctx context.Context) error {
	notices := c.options.Notices & (c.info.Identify.OAES | healthWarnings)
	if notices == 0 {
		return nil
	}
	// A target that refuses may still send the notices that are on by default.
	if _, err := c.execute(ctx, "enable notices", setFeature(nvme.FeatureAsyncEventConfig, notices), nil); err != nil && !isRefusal(err) {
		return err
	}
	go c.forwardEvents()
	return nil
}

func (c *Controller) forwardEvents() {
	wait := request{name: "event request", command: nvme.Command{Opcode: nvme.AdminAsyncEvent}}
	for {
		event, err := c.admin.execute(context.Background(), wait)
		if err != nil { // Asking again after a refusal would spin.
			return
		}
		select {
		case c.events <- nvme.AsyncEvent(event):
		case <-c.Done():
			return
		}
	}
}
