// Package datapath runs the daemon's pollers, and chooses the accel driver for all of them.
//
// Any goroutine but a poller may use a DataPath.
package datapath

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/lookaside"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

// ErrUnknownDriver means that no accel driver has the name.
var ErrUnknownDriver = errors.New("want inline or lookaside")

// spareProcs is how many goroutines can run while every poller and worker spins.
const spareProcs = 2

// DataPath is the running pollers.
type DataPath struct {
	Pollers []*poller.Poller
	// Balancer is nil if queues are placed in rotation.
	Balancer *balance.Balancer
	// Commands bounds what all devices fetch at once. It is nil if the process has no memory limit.
	Commands *npi.Budget

	log    *zap.Logger
	mu     sync.Mutex
	accel  config.Accel      // as it is now
	engine *lookaside.Engine // started when it is first chosen
}

// Start starts the pollers, and raises GOMAXPROCS if they would crowd the control plane out.
func Start(pollers config.Pollers, accelConfig config.Accel, log *zap.Logger) (*DataPath, error) {
	d := &DataPath{log: log, accel: accelConfig}
	d.accel.Driver, d.accel.Workers = config.DriverInline, max(accelConfig.Workers, len(accelConfig.CPUs))
	leaveRoomBeside(pollers.Number())
	respectMemoryLimit(pollers, log)
	d.Commands = commandBudget(pollers)
	for i := range pollers.Number() {
		settings := poller.Config{Index: i, PoolBytes: int(pollers.PoolSize), Spin: pollers.Spin}
		if len(pollers.CPUs) > 0 {
			settings.CPUs = pollers.CPUs[i : i+1]
		}
		p, err := poller.Start(settings)
		if err != nil {
			d.Stop()
			return nil, fmt.Errorf("start poller %d: %w", i, err)
		}
		d.Pollers = append(d.Pollers, p)
	}
	if pollers.Balance {
		shuffle, _ := time.ParseDuration(os.Getenv("NPID_TEST_SHUFFLE")) // Only tests set it.
		d.Balancer = balance.New(balance.Config{Pollers: d.Pollers, Shuffle: shuffle})
	}
	if err := d.SetAccel(&accelConfig.Driver, new(int(accelConfig.Threshold))); err != nil {
		d.Stop()
		return nil, err
	}
	return d, nil
}

func leaveRoomBeside(spinning int) {
	if runtime.GOMAXPROCS(0) < spinning+spareProcs {
		runtime.GOMAXPROCS(spinning + spareProcs)
	}
}

// Stop ends the pollers and the accel workers.
func (d *DataPath) Stop() {
	for _, p := range d.Pollers {
		p.Stop()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.engine != nil {
		d.engine.Close()
	}
}

// Accel returns the present driver, and the size below which sequences run inline.
func (d *DataPath) Accel() (driver string, thresholdBytes int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.accel.Driver, int(d.accel.Threshold)
}

// SetAccel changes what is not nil, on every poller or on none.
func (d *DataPath) SetAccel(driver *string, thresholdBytes *int) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	next := d.accel
	if driver != nil {
		next.Driver = *driver
	}
	if thresholdBytes != nil {
		next.Threshold = config.Size(*thresholdBytes)
	}
	if err := d.apply(next); err != nil {
		return errors.Join(err, d.apply(d.accel))
	}
	d.accel = next
	return nil
}

func (d *DataPath) apply(settings config.Accel) error {
	driver, err := d.driver(settings)
	for _, p := range d.Pollers {
		if err == nil {
			p.Call(func() { err = p.Accel().Switch(driver, int(settings.Threshold)) })
		}
	}
	return err
}

func (d *DataPath) driver(settings config.Accel) (_ accel.Driver, err error) {
	switch settings.Driver {
	case config.DriverInline:
		return accel.Inline(), nil
	case config.DriverLookaside:
		if d.engine == nil {
			leaveRoomBeside(len(d.Pollers) + settings.Workers)
			d.engine, err = lookaside.New(lookaside.Config{Workers: settings.Workers, CPUs: settings.CPUs, Log: d.log})
		}
		return d.engine, err
	}
	return nil, fmt.Errorf("there is no accel driver %.32q; %w", settings.Driver, ErrUnknownDriver)
}

// PollerStats is one poller's counters.
type PollerStats struct {
	poller.Stats
	Pool    accel.PoolStats
	Drivers []accel.DriverStats
	Moves   balance.Stats
}

// Stats reads every poller's counters, in order. It returns only when each has turned.
func (d *DataPath) Stats() []PollerStats {
	all := make([]PollerStats, len(d.Pollers))
	for i, p := range d.Pollers {
		p.Call(func() {
			all[i] = PollerStats{p.Stats(), p.Accel().Pool().Stats(), p.Accel().Stats(), d.Balancer.Stats(p)}
		})
	}
	return all
}
