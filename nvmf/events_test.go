package nvmf_test

import (
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

func (g *rig) requestEvent() *exchange {
	return g.admin(nvme.Command{Opcode: nvme.AdminAsyncEvent}, nil)
}

func (g *rig) enableEvents(mask uint32) {
	g.ok(g.admin(setFeature(nvme.FeatureAsyncEventConfig, mask), nil))
}

func (g *rig) expectEvent(x *exchange, want nvme.AsyncEvent) {
	g.Helper()
	equal(g, "event", nvme.AsyncEvent(g.ok(x).Result), want)
}

func TestEventRequestsAreParkedUpToTheLimitAndDroppedByReset(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	limit := int(g.identity().AERL) + 1
	if limit < 4 {
		t.Fatalf("only %d requests may wait, and Windows posts four", limit)
	}
	for range 3 {
		var parked []*exchange
		for range limit {
			parked = append(parked, g.requestEvent())
			g.pending(parked[len(parked)-1])
		}
		g.expect(g.requestEvent(), nvme.AsyncEventLimitExceeded)
		g.controller.Reset()
		for _, x := range parked {
			g.expect(x, nvme.AbortRequested)
		}
	}
}

func TestNamespaceEventIsMaskedUntilItsLogIsRead(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	first, second, third := g.requestEvent(), g.requestEvent(), g.requestEvent()
	g.add(2)
	g.pending(first) // The host has not enabled the notice.
	g.enableEvents(nvme.NoticeNamespaceChanged)
	g.remove(2)
	g.expectEvent(first, nvme.EventNamespaceChanged)

	g.add(3)
	retain := nvme.GetLogPage(nvme.LogChangedNamespaces, 0, 0, 4096)
	retain.CDW10 |= nvme.RetainAsyncEvent
	g.ok(g.admin(retain, dirty(4096)))
	g.add(4)
	g.pending(second)
	equal(t, "changed", nsids(g.log(nvme.LogChangedNamespaces, 4096)), [4]uint32{2, 3, 4})
	g.pending(second)

	g.change(1, func(info *bdev.Info) { info.TemperatureKelvin = 300 })
	g.pending(second)
	g.change(1, func(info *bdev.Info) { info.Blocks = 100 })
	g.expectEvent(second, nvme.EventNamespaceChanged)
	g.pending(third)
	equal(t, "changed by a resize", nsids(g.log(nvme.LogChangedNamespaces, 4096)), [4]uint32{1})
	g.expect(g.io(blockCommand(nvme.OpRead, 100, 1), nil), nvme.LBAOutOfRange)
}

func TestEventWaitsForARequest(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	g.enableEvents(nvme.NoticeNamespaceChanged)
	g.add(1)
	g.controller.ReportInvalidDoorbell()
	g.expectEvent(g.requestEvent(), 0x010000)
	g.expectEvent(g.requestEvent(), nvme.EventNamespaceChanged)
	equal(t, "queue of the error", decode[nvme.ErrorEntry](g, g.log(nvme.LogError, 64)).SQID, 0xffff)

	g.controller.ReportInvalidDoorbell()
	g.controller.Reset()
	g.pending(g.requestEvent())
}

func TestHealthComesFromTheDevices(t *testing.T) {
	g := newRig(t, 2, nvmf.ControllerConfig{})
	g.enableEvents(0xff)
	g.change(1, func(info *bdev.Info) { info.TemperatureKelvin = 320 })
	g.change(2, func(info *bdev.Info) { info.TemperatureKelvin = 310 })
	x := g.requestEvent()
	g.pending(x)
	g.ok(g.admin(setFeature(nvme.FeatureTemperatureThreshold, 320), nil))
	g.expectEvent(x, 0x020101)
	equal(t, "temperature", g.smart().TemperatureKelvin, 320)

	x = g.requestEvent()
	g.change(1, func(info *bdev.Info) { info.TemperatureKelvin = 321 })
	g.pending(x) // The warning is not new.
	g.change(2, func(info *bdev.Info) { info.CriticalWarning = 0b100 })
	g.expectEvent(x, 0x020001)
	equal(t, "critical warning", g.smart().CriticalWarning, 0b110)
}
