// Package daemon puts the daemon together: the stored state, the pollers, the
// model, and the gRPC and HTTP servers.
//
// A Daemon owns all of these from Start to Close. Apart from raising GOMAXPROCS
// it changes nothing about its process, so several may run in one.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev/intent"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/bdev/remote/linkwatch"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/datapath"
	"github.com/npid-project/npid/internal/control/metrics"
	"github.com/npid-project/npid/internal/control/model"
	"github.com/npid-project/npid/internal/control/opi"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/dirlock"
	"github.com/npid-project/npid/internal/portfilter"
	"github.com/npid-project/npid/internal/version"
)

// commitPatience is how long a stop waits for a change that the disk holds up.
const commitPatience = 2 * time.Second

// Options is what a daemon takes from its process. The zero value is usable.
type Options struct {
	Log *zap.Logger
	// Store, unless it is nil or handover.None, keeps hosts attached from one daemon to the next.
	Store handover.Store
	// Uptime is how long the machine has been up.
	Uptime time.Duration

	logs   *Logs // in place of Log
	filter *portfilter.Filter
}

// Daemon is a running daemon.
type Daemon struct {
	config      *config.Config
	log         *zap.Logger
	descriptors handover.Store
	options     Options
	trouble     trouble

	grpcListeners []net.Listener
	httpListener  net.Listener // nil without metrics
	dataPath      *datapath.DataPath
	model         *model.Model
	opi           *opi.Service
	metrics       *metrics.Registry
	liveness      liveness

	stopping chan struct{}
	undo     []func() error // run last to first
	close    func() error
}

// Start checks the settings, restores what is stored, and serves. It waits for no target.
// If hosts wait in the descriptor store and c cannot be used, it runs on the last good configuration.
func Start(c *config.Config, options Options) (*Daemon, error) {
	options.Log, options.Store = cmp.Or(options.Log, zap.NewNop()), cmp.Or(options.Store, handover.None)
	return startFiltered(func() (*config.Config, error) { return c, nil }, options)
}

func newDaemon(c *config.Config, options Options) *Daemon {
	d := &Daemon{config: c, log: options.Log, descriptors: options.Store, options: options, stopping: make(chan struct{})}
	if options.logs != nil {
		d.log = options.logs.Logger(c.Log)
	}
	d.close = sync.OnceValue(d.stop)
	return d
}

// launch is start that leaves nothing behind if it fails.
func (d *Daemon) launch(open func() (openState, error)) (*Daemon, error) {
	if err := d.start(open); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// start does all that may fail before it adopts any host, so a bad setting costs no host its disk.
func (d *Daemon) start(open func() (openState, error)) error {
	c := d.config
	opened, err := open()
	if err != nil {
		return err
	}
	stored, state := opened.store, opened.state
	d.undo = append(d.undo, stored.Close)
	// A state that may be the wrong one must not pass for the last good one.
	keepsLastGood := d.descriptors != handover.None && len(d.trouble.unknown) == 0
	if keepsLastGood {
		stored.Mirror(func(image []byte) { d.keep(imageName, image) })
	}
	lock, err := dirlock.Acquire(c.RunDir, runLockName, c.RunMode())
	if err != nil {
		return fmt.Errorf("run folder: %w", err)
	}
	d.undo = append(d.undo, lock.Close)

	d.setUpPorts()
	serveGRPC, err := d.listenGRPC()
	if err != nil {
		return err
	}
	if err := d.listenHTTP(); err != nil {
		return err
	}
	if d.dataPath, err = datapath.Start(c.Pollers, c.Accel, d.log); err != nil {
		return err
	}
	d.atStop(d.dataPath.Stop)
	d.liveness.turn = func() { d.dataPath.Stats() }

	parts := d.modelParts(stored)
	if d.model, err = model.Open(parts, state); err != nil {
		return err
	}
	d.opi = opi.Open(d.model, parts, state.Objects)
	d.undo = append(d.undo, func() error {
		defer time.AfterFunc(commitPatience, stored.Abandon).Stop()
		return d.stopModel()
	})
	if keepsLastGood && d.trouble.config == nil {
		d.keepSettings()
	}
	d.announce(keepsLastGood)
	for _, problem := range d.trouble.problems() {
		d.log.Error(problem)
	}
	d.metrics = metrics.New(d.model.Measure, d.dataPath.Stats)
	d.metrics.WatchDaemon(d.measure)
	d.metrics.WatchFilter(d.options.filter.Status)
	d.model.AdmitListeners(d.options.filter)
	d.options.filter.Prune()
	serveGRPC()
	d.serveHTTP()
	d.log.Info("ready", zap.String("version", version.String()), zap.String("grpc", d.GRPCAddress()), zap.String("metrics", d.MetricsAddress()),
		zap.String("state_dir", c.StateDir), zap.Int("devices", len(state.Devices)), zap.Int("volumes", len(state.Volumes)))
	return nil
}

func (d *Daemon) modelParts(stored *store.Store) model.Parts {
	parts := model.Parts{
		Config: d.config, Log: d.log, Store: stored, Descriptors: d.descriptors, DataPath: d.dataPath, Fabric: d.startFabric(),
		Uptime: d.options.Uptime, Trouble: &model.Trouble{Problems: d.trouble.problems(), Reserved: d.trouble.unknown},
	}
	if len(d.trouble.unknown) > 0 {
		parts.Descriptors = &reserving{d.descriptors, d.trouble.unknown}
	}
	if d.trouble.state != nil {
		withoutDisk := *d.config
		withoutDisk.StateDir = intent.StandIn(d.config.RunDir)
		parts.Config = &withoutDisk
	}
	return parts
}

func (d *Daemon) measure() metrics.Daemon {
	m := metrics.Daemon{ConfigFallback: d.trouble.config != nil, StateInMemory: d.trouble.state != nil, UnknownHandovers: len(d.trouble.unknown)}
	if d.options.logs != nil {
		m.DroppedLogLines = d.options.logs.queue.Dropped()
	}
	return m
}

func (d *Daemon) atStop(stop func()) {
	d.undo = append(d.undo, func() error { stop(); return nil })
}

func (d *Daemon) startFabric() *remote.Fabric {
	links, err := linkwatch.New()
	if err != nil {
		d.log.Warn("cannot watch the network's links, so only keep-alives will find a pulled cable", zap.Error(err))
	} else {
		d.atStop(links.Close)
	}
	fabric := remote.NewFabric(remote.Config{Pollers: d.dataPath.Pollers, Log: d.log, Links: links, BeforeDial: d.options.filter.AdmitTarget})
	d.atStop(fabric.Close)
	return fabric
}

func (d *Daemon) stopModel() error {
	if d.descriptors == handover.None {
		return d.model.Close()
	}
	ctx, cancel := context.WithTimeout(context.Background(), d.config.DrainTimeout)
	defer cancel()
	if err := d.model.Suspend(ctx); err != nil {
		d.log.Warn("some commands are left for the next process", zap.Error(err))
	}
	return nil
}

// Close stops the daemon. With a descriptor store, its hosts stay attached and
// wait for the next one; without, they lose their disks. It may be called again.
func (d *Daemon) Close() error { return d.close() }

func (d *Daemon) stop() (err error) {
	close(d.stopping)
	for _, undo := range slices.Backward(d.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

// GRPCAddress is the first place where the services listen, in the form that grpc.NewClient takes.
func (d *Daemon) GRPCAddress() string { return addressOf(d.grpcListeners[0]) }

// MetricsAddress is where metrics and health are served, or empty.
func (d *Daemon) MetricsAddress() string {
	if d.httpListener == nil {
		return ""
	}
	return addressOf(d.httpListener)
}
