package conformance

import (
	"bytes"
	"slices"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/nvme"
)

func (r *rig) identify(cns uint8, nsid uint32) []byte {
	r.Helper()
	data, err := r.c.Identify(r.ctx, cns, nsid)
	r.must(err)
	return data
}

func TestIdentifiersAreStableAndDistinct(t *testing.T) {
	everywhere(t, func(r *rig) {
		descriptors := r.identify(nvme.CNSNamespaceDescriptors, 1)
		if r.ns.UUID != r.drive.UUID || !bytes.Equal(host.FindDescriptor(descriptors, nvme.DescriptorNGUID), r.ns.Identity.NGUID[:]) {
			r.Errorf("descriptors %x disagree with the volume or with NGUID %x", descriptors[:64], r.ns.Identity.NGUID)
		}
		if eui := host.FindDescriptor(descriptors, nvme.DescriptorEUI64); zero(r.ns.Identity.NGUID[:]) || eui != nil && zero(eui) {
			r.Error("an identifier is all zeroes")
		}
		before := *r.c.Identity()
		r.attach()
		if *r.c.Identity() != before || !bytes.Equal(r.identify(nvme.CNSNamespaceDescriptors, 1), descriptors) {
			r.Error("the identity changed for the next host")
		}
		other := newRig(r.T, hosttest.Config{Name: "pf0vf1", Way: r.drive.Way, Pollers: r.drive.Pollers}).c.Identity()
		if other.SN == before.SN || other.SUBNQN == before.SUBNQN {
			r.Error("two drives share a serial number or an NQN")
		}
	})
}

func TestProbesAreRefusedQuietly(t *testing.T) {
	for _, way := range hosttest.Ways {
		core, logs := observer.New(zap.InfoLevel)
		r := newRig(t, hosttest.Config{Way: way, Log: zap.New(core)})
		logs.TakeAll()
		at := r.alloc(page).Address
		for what, c := range map[string]struct {
			command nvme.Command
			want    nvme.Status
		}{
			"command set identify":  {nvme.Command{Opcode: nvme.AdminIdentify, CDW10: 0x06}, nvme.InvalidField},
			"vendor identify":       {nvme.Command{Opcode: nvme.AdminIdentify, CDW10: 0xff}, nvme.InvalidField},
			"namespace 0":           {nvme.Command{Opcode: nvme.AdminIdentify}, nvme.InvalidNamespace},
			"inactive descriptors":  {nvme.Command{Opcode: nvme.AdminIdentify, CDW10: 0x03, NSID: 2}, nvme.InvalidField},
			"vendor log":            {nvme.GetLogPage(0xc0, 0, 0, 512), nvme.InvalidLogPage},
			"offset beyond the log": {nvme.GetLogPage(nvme.LogSMART, 0, 1<<63, 512), nvme.InvalidField},
			"log of 16 GiB":         {nvme.Command{Opcode: nvme.AdminGetLogPage, CDW10: 0xffff0002, CDW11: 0xffff}, nvme.InvalidField},
			"vendor feature":        {getFeature(0xd0, 0), nvme.InvalidField},
			"format":                {nvme.Command{Opcode: 0x80, NSID: 1}, nvme.InvalidOpcode},
			"Fabrics command":       {nvme.Command{Opcode: nvme.OpFabrics}, nvme.InvalidOpcode},
		} {
			c.command.PRP1 = at
			r.admin(way.Name+": "+what, c.command, c.want)
		}
		if logs.Len() > 0 {
			t.Errorf("%s: logged %v", way.Name, logs.All())
		}
	}
}

func TestMandatoryFeatures(t *testing.T) {
	everywhere(t, func(r *rig) {
		values := map[uint8]uint32{
			nvme.FeatureArbitration: 3, nvme.FeaturePowerManagement: 0, nvme.FeatureTemperatureThreshold: 350,
			nvme.FeatureErrorRecovery: 20, nvme.FeatureVolatileWriteCache: 0, nvme.FeatureInterruptCoalescing: 0x0105,
			nvme.FeatureInterruptVector: 1<<16 | 1, nvme.FeatureWriteAtomicity: 1, nvme.FeatureAsyncEventConfig: 0x11f,
		}
		get := func(id uint8) uint32 {
			if id == nvme.FeatureInterruptVector {
				return r.admin("get", getFeature(id, 1), nvme.Success)
			}
			return r.admin("get", getFeature(id, 0), nvme.Success)
		}
		defaults := map[uint8]uint32{}
		for id, value := range values {
			defaults[id] = get(id)
			r.admin("set", setFeature(id, value), nvme.Success)
			if got := get(id); got != value {
				r.Errorf("feature %d is %#x after setting %#x", id, got, value)
			}
		}
		r.works()
		r.reset()
		for id, want := range defaults {
			if got := get(id); got != want {
				r.Errorf("feature %d is %#x after a reset, want %#x", id, got, want)
			}
		}
	})
}

func TestMandatoryLogs(t *testing.T) {
	everywhere(t, func(r *rig) {
		var slots [512]byte
		r.must(r.c.Log(r.ctx, nvme.LogFirmwareSlot, &slots))
		if slots[0]&7 != 1 || !bytes.Equal(slots[8:16], r.c.Identity().FR[:]) {
			r.Errorf("the firmware log starts %q, and Identify gives revision %q", slots[:16], r.c.Identity().FR)
		}
		// A host may ask for more than there is, and must not get stale bytes.
		long := bytes.Repeat([]byte{paintByte}, 2*page)
		buffer := r.list(long)
		command := nvme.GetLogPage(nvme.LogSMART, nvme.AllNamespaces, 0, len(long))
		command.PRP1, command.PRP2 = buffer.Address, buffer.Address+page
		r.admin("long SMART log", command, nvme.Success)
		if rest := buffer.Slice(nvme.SMARTLogBytes, len(long)-nvme.SMARTLogBytes); !zero(rest.Bytes) && !painted(rest) {
			r.Error("there are stray bytes after the log")
		}
	})
}

func (r *rig) requestEvent() *host.Pending {
	r.Helper()
	pending, err := r.c.StartAdmin(r.ctx, nvme.Command{Opcode: nvme.AdminAsyncEvent})
	r.must(err)
	return pending
}

func (r *rig) awaitEvent(pending *host.Pending, want nvme.AsyncEvent) {
	r.Helper()
	completion, err := pending.Wait(r.ctx)
	r.must(err)
	if got := nvme.AsyncEvent(completion.Result); got != want {
		r.Errorf("got event %#x, want %#x", got, want)
	}
}

// stillParked runs a later command, which collects whatever has completed.
func (r *rig) stillParked(pending *host.Pending) bool {
	r.admin("get a feature", getFeature(nvme.FeatureArbitration, 0), nvme.Success)
	return !pending.Done()
}

func (r *rig) expectChanged(want ...uint32) {
	r.Helper()
	var changed [1024]uint32
	r.must(r.c.Log(r.ctx, nvme.LogChangedNamespaces, &changed))
	if got := changed[:slices.Index(changed[:], 0)]; !slices.Equal(got, want) {
		r.Errorf("changed namespaces are %v, want %v", got, want)
	}
}

func TestEventRequestsAreParkedUntilReset(t *testing.T) {
	everywhere(t, func(r *rig) {
		limit := int(r.c.Identity().AERL) + 1
		if limit < 4 {
			r.Errorf("only %d requests can wait", limit)
		}
		for range 3 {
			var parked []*host.Pending
			for range limit {
				parked = append(parked, r.requestEvent())
			}
			r.admin("one too many", nvme.Command{Opcode: nvme.AdminAsyncEvent}, nvme.AsyncEventLimitExceeded)
			if slices.ContainsFunc(parked, (*host.Pending).Done) {
				r.Fatal("a request completed with no event")
			}
			r.reset()
		}
	})
}

func TestNamespaceEvents(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.admin("enable notices", setFeature(nvme.FeatureAsyncEventConfig, nvme.NoticeNamespaceChanged), nvme.Success)
		pending := r.requestEvent()
		volume := r.drive.Attach(5)
		r.awaitEvent(pending, nvme.EventNamespaceChanged)

		pending = r.requestEvent()
		r.drive.Change(func(info *bdev.Info) { info.Blocks /= 2 })
		if r.idle(); !r.stillParked(pending) {
			r.Error("a second event came before the log was read")
		}
		r.expectChanged(1, 5)
		if r.namespace(5).UUID != volume.UUID || r.namespace(1).Blocks != r.ns.Blocks/2 {
			r.Error("Identify does not show the changes")
		}
		r.run("read beyond the new end", r.ns.Command(nvme.OpRead, r.ns.Blocks/2, 1), r.alloc(blockBytes), nvme.LBAOutOfRange)

		buffer := r.alloc(page)
		paint(buffer)
		r.stall(1, buffer)
		r.must(r.drive.Subsystem.RemoveNamespace(1))
		if completion := r.collect()[0]; completion.Status().Code() == nvme.Success || !painted(buffer) {
			r.Error("a read outlived its namespace")
		}
		r.awaitEvent(pending, nvme.EventNamespaceChanged)
		r.expectChanged(1)
		if active, err := r.c.ActiveNamespaces(r.ctx); err != nil || !slices.Equal(active, []uint32{5}) {
			r.Errorf("active namespaces are %v, %v", active, err)
		}
	})
}

func TestHealthEvents(t *testing.T) {
	everywhere(t, func(r *rig) {
		const temperatureWarning, temperatureEvent = 1 << 1, 0x020101
		r.admin("enable warnings", setFeature(nvme.FeatureAsyncEventConfig, 0xff), nvme.Success)
		r.admin("set a threshold", setFeature(nvme.FeatureTemperatureThreshold, 330), nvme.Success)
		r.drive.Change(func(info *bdev.Info) { info.TemperatureKelvin = 331 })
		r.awaitEvent(r.requestEvent(), temperatureEvent)
		log, err := r.c.SMART(r.ctx)
		r.must(err)
		if log.CriticalWarning != temperatureWarning || log.TemperatureKelvin != 331 {
			r.Errorf("SMART shows warnings %#x at %d K", log.CriticalWarning, log.TemperatureKelvin)
		}
	})
}
