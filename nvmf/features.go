package nvmf

import (
	"time"

	"github.com/npid-project/npid/nvme"
)

// Fields of Get Features and Set Features (NVMe 1.4, 5.21), and of the features (NVMe 1.4, 5.21.1).
const (
	selectCurrent      = 0
	selectCapabilities = 3
	saveFeature        = 1 << 31

	capabilityPerNamespace = 1 << 1
	capabilityChangeable   = 1 << 2

	arbitrationMask    = 0xffffff07
	burstUnlimited     = 7
	powerStateMask     = 0x1f
	workloadHintMask   = 0xe0
	deallocatedError   = 1 << 16
	coalescingDisabled = 1 << 16
	allSensors         = 0xf
	healthEventsMask   = 0xff
)

// features holds the values that a host can set. They are part of ControllerState.
type features struct {
	arbitration   uint32
	power         uint32
	writeCache    uint32
	coalescing    uint32
	atomicity     uint32
	eventConfig   uint32
	thresholds    [2]uint32 // over and under, in kelvin
	vectors       [MaxQueues + 1]uint32
	recoveryLimit [MaxNamespaces]uint32
	_             uint32
}

func defaultFeatures() features {
	return features{arbitration: burstUnlimited, writeCache: 1, thresholds: [2]uint32{warningKelvin, 0}}
}

// setting is the part of a feature that a command selects.
type setting struct {
	value    *uint32
	mask     uint32 // the bits that are stored
	refused  uint32 // the bits that ask for something unsupported
	selector uint32 // the bits that Get Features echoes
}

// setting finds a stored feature in f. Its value is nil if the command names none.
func (c *Controller) setting(f *features, command *nvme.Command) setting {
	id, argument := uint8(command.CDW10), command.CDW11
	pcie := c.config.Fabrics == nil
	switch {
	case id == nvme.FeatureAsyncEventConfig:
		return setting{value: &f.eventConfig, mask: healthEventsMask | c.notices()}
	case c.subsystem.isDiscovery():
	case id == nvme.FeatureArbitration:
		return setting{value: &f.arbitration, mask: arbitrationMask}
	case id == nvme.FeaturePowerManagement:
		return setting{value: &f.power, mask: workloadHintMask, refused: powerStateMask}
	case id == nvme.FeatureTemperatureThreshold:
		sensor, side := argument>>16&0xf, argument>>20&3
		if side < 2 && (sensor == 0 || sensor == allSensors && command.Opcode == nvme.AdminSetFeatures) {
			return setting{value: &f.thresholds[side], mask: 0xffff, selector: side << 20}
		}
	case id == nvme.FeatureErrorRecovery:
		index := uint32(0)
		if validNSID(command.NSID) {
			index = command.NSID - 1
		}
		return setting{value: &f.recoveryLimit[index], mask: 0xffff, refused: deallocatedError}
	case id == nvme.FeatureVolatileWriteCache:
		return setting{value: &f.writeCache, mask: 1}
	case id == nvme.FeatureWriteAtomicity:
		return setting{value: &f.atomicity, mask: 1}
	case id == nvme.FeatureInterruptCoalescing && pcie:
		return setting{value: &f.coalescing, mask: 0xffff}
	case id == nvme.FeatureInterruptVector && pcie && int(argument&0xffff) <= c.config.MaxQueues:
		return setting{value: &f.vectors[argument&0xffff], mask: coalescingDisabled, selector: argument & 0xffff}
	}
	return setting{}
}

func (c *Controller) queueCounts() uint32 { return uint32(c.config.MaxQueues-1) * (1<<16 | 1) }

// featureValue returns the current or default value of the feature that command names.
func (c *Controller) featureValue(command *nvme.Command, current bool) (value uint32, known bool) {
	switch id := uint8(command.CDW10); {
	case id == nvme.FeatureNumberOfQueues && !c.subsystem.isDiscovery():
		return c.queueCounts(), true
	case c.featureBytes(id) > 0:
		return 0, true
	case id == nvme.FeatureKeepAliveTimer && c.config.Fabrics == nil:
		if current {
			value = c.state.extra.keepAlive
		}
		return value, true
	case id == nvme.FeatureKeepAliveTimer:
		if current {
			return uint32(c.timeout.Milliseconds()), true
		}
		return uint32(c.config.Fabrics.KeepAlive.Milliseconds()), true
	}
	f := &c.state.features
	if !current {
		f = new(defaultFeatures())
	}
	s := c.setting(f, command)
	if s.value == nil {
		return 0, false
	}
	return *s.value | s.selector, true
}

// getFeature gives the default for a saved value, since nothing is saveable (NVMe 1.4, Get Features command).
func (c *Controller) getFeature(r *Request) nvme.Status {
	selection := r.Command.CDW10 >> 8 & 7
	value, known := c.featureValue(&r.Command, selection == selectCurrent)
	if !known || selection > selectCapabilities {
		return invalidField
	}
	perNamespace := uint8(r.Command.CDW10) == nvme.FeatureErrorRecovery
	if perNamespace {
		if status := c.checkFeatureNamespace(r.Command.NSID); status != nvme.Success {
			return status
		}
	}
	if selection == selectCapabilities {
		value = capabilityChangeable
		if perNamespace {
			value |= capabilityPerNamespace
		}
	}
	r.Result = uint64(value)
	if id := uint8(r.Command.CDW10); c.featureBytes(id) > 0 && selection != selectCapabilities {
		var data []byte
		if selection == selectCurrent {
			data = c.featureData(id)
		}
		return r.reply(data, c.featureBytes(id))
	}
	return nvme.Success
}

func namesController(nsid uint32) bool { return nsid == 0 || nsid == nvme.AllNamespaces }

func (c *Controller) checkFeatureNamespace(nsid uint32) nvme.Status {
	switch {
	case namesController(nsid):
	case !validNSID(nsid):
		return invalidNamespace
	case c.subsystem.namespace(nsid) == nil:
		return inactiveNamespace
	}
	return nvme.Success
}

func (c *Controller) setFeature(r *Request) {
	status := c.storeFeature(r)
	if status != nvme.Success {
		r.finish(status)
		return
	}
	c.applyFeatures()
	if uint8(r.Command.CDW10) == nvme.FeatureVolatileWriteCache && c.state.features.writeCache == 0 {
		r.flushAll() // The host will not flush what the cache still holds.
		return
	}
	r.finish(nvme.Success)
	c.noticeChanges(0) // A threshold or a newly enabled event may apply at once.
}

// storeFeature checks and applies a Set Features (NVMe 1.4, 5.21).
func (c *Controller) storeFeature(r *Request) nvme.Status {
	command := &r.Command
	id, argument := uint8(command.CDW10), command.CDW11
	_, known := c.featureValue(command, true)
	switch {
	case !known:
		return invalidField
	case command.CDW10&saveFeature != 0:
		return nvme.FeatureNotSaveable | nvme.DoNotRetry
	case id != nvme.FeatureErrorRecovery && validNSID(command.NSID):
		return nvme.FeatureNotNamespaceSpecific | nvme.DoNotRetry
	}
	if status := c.checkFeatureNamespace(command.NSID); status != nvme.Success {
		return status
	}
	switch id {
	case nvme.FeatureNumberOfQueues:
		return c.grantQueues(r)
	case nvme.FeatureKeepAliveTimer:
		if c.config.Fabrics == nil {
			c.state.extra.keepAlive = argument
		} else {
			c.setKeepAlive(time.Duration(argument) * time.Millisecond)
		}
		return nvme.Success
	case nvme.FeatureTimestamp, nvme.FeatureHostBehavior:
		return c.storeFeatureData(r, id)
	}
	f := &c.state.features
	s := c.setting(f, command)
	if argument&s.refused != 0 {
		return invalidField
	}
	*s.value = argument & s.mask
	if id == nvme.FeatureErrorRecovery && namesController(command.NSID) {
		for i := range f.recoveryLimit {
			f.recoveryLimit[i] = *s.value
		}
	}
	return nvme.Success
}

// grantQueues refuses a count of 65,536, and any once an I/O queue exists (NVMe 1.4, 5.21.1.7).
func (c *Controller) grantQueues(r *Request) nvme.Status {
	switch wanted := r.Command.CDW11; {
	case wanted&0xffff == 0xffff || wanted>>16 == 0xffff:
		return invalidField
	case c.openQueues.Load() > 0:
		return nvme.CommandSequenceError | nvme.DoNotRetry
	}
	r.Result = uint64(c.queueCounts())
	return nvme.Success
}
