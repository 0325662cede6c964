package npi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

// Sizes and limits of a function.
const (
	MaxQueues       = nvmf.MaxQueues // I/O queue pairs
	MaxQueueEntries = 1024           // in one I/O queue: CAP.MQES (NVMe 1.4, 3.1.1)
	MaxMappings     = 512            // files behind a host's memory, and so the ranges that are sure to fit
	MaxRanges       = 65535          // ranges of host memory
	ConfigBytes     = 4096           // (PCI Express Base, PCI Express Enhanced Configuration Access Mechanism)
	BAR0Bytes       = 16 << 10       // registers, doorbells and the MSI-X table; the least allowed (NVMe 1.4, MLBAR)
	DoorbellBytes   = 4096           // the doorbell page, at nvme.RegDoorbells
	LinkStateBytes  = 32 << 10       // see Function.LinkState
)

const (
	queueIDs      = MaxQueues + 1 // with the admin queue's
	doorbellCount = 2 * queueIDs
)

// Config sets up a function.
type Config struct {
	Name      string // unique in the process; it and a dot start the names of stored descriptors
	Subsystem *nvmf.Subsystem
	Pollers   []*poller.Poller // those that I/O queues are spread over
	Home      *poller.Poller   // runs the registers and the admin queue; default: the first
	MaxQueues int              // I/O queue pairs; default: MaxQueues. An adopted function keeps its own.
	MSI       bool             // offer MSI in place of MSI-X; it must not change under a host
	Store     handover.Store   // default: handover.None
	Log       *zap.Logger      // default: none

	// Balancer, if set, places I/O queues by load, and moves them. It must have all of Pollers.
	Balancer *balance.Balancer
	// Budget, if set, bounds the commands that this function and others fetch at once.
	Budget *Budget
	// NoShadowDoorbells withholds Doorbell Buffer Config from the host.
	NoShadowDoorbells bool
	// RetryTime is as in nvmf.ControllerConfig.
	RetryTime time.Duration
	// BootVolumeReady, if set, reports whether firmware could read its disk now. No poller calls it.
	BootVolumeReady func() bool
}

// Function is one PCIe function. Its methods are for the home poller, except where they say otherwise.
type Function struct {
	config       Config
	log          *zap.Logger
	block        *block
	controller   *nvmf.Controller
	fixedBits    configBytes
	writableBits configBytes
	end          sync.Once

	memory     *hostmem.Space
	files      *hostmem.Files
	ranges     rangeRecords
	bellOwners [doorbellCount]atomic.Pointer[completionQueue]

	host     Host
	attached bool
	cqs      [queueIDs]*completionQueue
	sqs      [queueIDs]*submissionQueue

	pendingSteps int // steps on other pollers or goroutines
	settled      []func()

	changing bool // queues are being taken over or dropped
	flushing bool // for a shutdown
	ending   bool
	closed   bool // the block is gone

	boot      *bootWait // since the last reset
	bootWaits sync.WaitGroup

	failure    string
	interrupts uint64 // of queues that are gone
	replayed   uint64
}

// NewFunction returns a function with no host. If config.Store holds a
// predecessor's state under its name, the function adopts that, and carries on
// at Attach. State that cannot be adopted is logged, and leaves the controller
// failed until it is reset. No poller may call NewFunction.
func NewFunction(config Config) (*Function, error) {
	switch {
	case config.Subsystem == nil || len(config.Pollers) == 0:
		return nil, errors.New("a device needs a subsystem and a poller")
	case config.MaxQueues < 0 || config.MaxQueues > MaxQueues:
		return nil, fmt.Errorf("a device has 1 to %d queue pairs, not %d", MaxQueues, config.MaxQueues)
	}
	config.Home = cmp.Or(config.Home, config.Pollers[0])
	config.MaxQueues = cmp.Or(config.MaxQueues, MaxQueues)
	config.Store = cmp.Or(config.Store, handover.None)
	config.Log = limitLog(cmp.Or(config.Log, zap.NewNop())).With(zap.String("device", config.Name))

	f := &Function{config: config, log: config.Log}
	f.files = f.storedFiles()
	f.memory = hostmem.NewSpace(func() { f.reportFailure(errHostFault) })
	if err := f.openState(); err != nil {
		return nil, fmt.Errorf("device %s: %w", config.Name, err)
	}
	f.removeUnclaimed()
	f.checkAdoptedQueues()
	f.config.MaxQueues = int(f.block.device.maxQueues)
	f.setUpConfig()
	config.Home.Call(func() {
		f.controller = config.Subsystem.NewController(config.Home, nvmf.ControllerConfig{
			ID: 1, MaxQueues: f.config.MaxQueues,
			VendorID: vendorID, SubsystemVendorID: vendorID,
			SGLS: sglSupport, ShadowDoorbells: !config.NoShadowDoorbells,
			State: f.block.controller, RetryTime: config.RetryTime,
		})
	})
	return f, nil
}

// Config returns the function's settings with the defaults filled in, and with
// a logger that a host cannot flood. Any goroutine may call it.
func (f *Function) Config() Config { return f.config }

// Close ends the function for good, and lets go of the host's memory. No poller may call it.
func (f *Function) Close() {
	f.end.Do(func() {
		f.halt()
		f.config.Store.Remove(f.blockName())
		for _, serial := range f.files.Close() {
			f.config.Store.Remove(f.memoryName(serial))
		}
		f.release()
	})
}

// Suspend ends the function and leaves its state for a successor, which may be an earlier release. It stops
// fetching, and waits for the commands in flight. If ctx ends first, it leaves
// them to be run again and says so; the state is good either way. No poller may call it.
func (f *Function) Suspend(ctx context.Context) (err error) {
	f.end.Do(func() {
		drained := make(chan struct{})
		f.config.Home.Post(func() {
			f.WhenSettled(func() {
				f.ending = true
				f.onEveryQueue((*completionQueue).drain, func() { close(drained) })
			})
		})
		select {
		case <-drained:
		case <-ctx.Done():
		}
		f.halt()
		if left := f.block.unfinished(); left > 0 {
			err = fmt.Errorf("device %s left %d commands for its successor: %w", f.config.Name, left,
				cmp.Or(ctx.Err(), errHostUnreachable))
		}
		if err := f.storeRollbackCopy(); err != nil {
			f.log.Warn("a rollback to a release with state block format 1 would disconnect the host", zap.Error(err))
		}
		f.release()
	})
	return err
}

var errHostUnreachable = errors.New("their completions could not be delivered")

// halt returns once no poller will touch the block or the host's memory again.
func (f *Function) halt() {
	halted := make(chan struct{})
	f.config.Home.Post(func() {
		f.ending = true
		f.endBootWait()
		f.stopQueues(func() {})
		f.WhenSettled(func() {
			f.forgetQueues()
			f.controller.Close()
			f.closed = true
			close(halted)
		})
	})
	<-halted
	f.bootWaits.Wait()
}

func (f *Function) release() {
	f.files.Close()
	f.block.file.Close()
}

// Busy reports whether an earlier call has yet to take effect.
func (f *Function) Busy() bool { return f.pendingSteps > 0 }

// WhenSettled calls done once the function is not Busy, perhaps at once.
func (f *Function) WhenSettled(done func()) {
	if f.Busy() {
		f.settled = append(f.settled, done)
	} else {
		done()
	}
}

// begin makes the function busy until done is called, once, from any goroutine. That runs then on the home poller.
func (f *Function) begin(then func()) (done func()) {
	f.pendingSteps++
	return func() {
		f.config.Home.Post(func() {
			then()
			f.pendingSteps--
			for f.pendingSteps == 0 && len(f.settled) > 0 {
				next := f.settled[0]
				f.settled = f.settled[1:]
				next()
			}
		})
	}
}

// offload runs work, which may block, off the pollers.
func (f *Function) offload(work, then func()) {
	done := f.begin(then)
	go func() {
		work()
		done()
	}()
}

// queueStep runs on a queue's poller, and calls done now or later.
type queueStep func(cq *completionQueue, done func())

func (f *Function) onQueue(cq *completionQueue, step queueStep, then func()) {
	done := f.begin(then)
	cq.placement.Post(func() { step(cq, done) })
}

func (f *Function) onEveryQueue(step queueStep, then func()) {
	left := 1
	finished := func() {
		if left--; left == 0 {
			then()
		}
	}
	for _, cq := range f.cqs {
		if cq != nil {
			left++
			f.onQueue(cq, step, finished)
		}
	}
	finished()
}
