package daemon

import (
	"slices"

	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev/remote/linkwatch"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/portfilter"
)

// startFiltered is startOrFallBack with the predecessor's port filter, which must outlast a first attempt that fails.
// Taking it first also keeps its descriptors from passing for those of hosts.
func startFiltered(load func() (*config.Config, error), options Options) (*Daemon, error) {
	options.filter = portfilter.Inherit(options.Store)
	d, err := startOrFallBack(load, options)
	if err != nil {
		options.filter.Close()
		return nil, err
	}
	// It closes last, since connections are made until the fabric has closed.
	d.undo = slices.Insert(d.undo, 0, func() error { options.filter.Close(); return nil })
	return d, nil
}

// setUpPorts only logs a failure. Volumes may have other paths, so one missing port does not keep them all down.
func (d *Daemon) setUpPorts() {
	var filtered []string
	for _, port := range d.config.Fabric.Ports {
		if port.Filter {
			filtered = append(filtered, port.Interface)
		}
	}
	d.options.filter.Start(filtered, d.log)
	for _, port := range d.config.Fabric.Ports {
		if err := (linkwatch.Port{Interface: port.Interface, Addresses: port.Addresses, MTU: port.MTU}).SetUp(); err != nil {
			d.log.Error("cannot set up a storage port", zap.String("interface", port.Interface), zap.Error(err))
		}
	}
}
