package npi

import (
	"testing"

	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
)

func TestEventSurvivesACrashAtEveryPoint(t *testing.T) {
	for dieAt := 1; ; dieAt++ {
		r := newRig(t)
		r.mustAdmin(nvme.Command{Opcode: nvme.AdminSetFeatures, CDW10: uint32(nvme.FeatureAsyncEventConfig), CDW11: nvme.NoticeNamespaceChanged})
		address, list := r.alloc(page)
		readLog := nvme.GetLogPage(nvme.LogChangedNamespaces, nvme.AllNamespaces, 0, page)
		readLog.PRP1 = address
		points, died := 0, false
		crash.SetHook(func() {
			if points++; points == dieAt {
				panic(errKilled)
			}
		})
		t.Cleanup(func() { crash.SetHook(nil) })
		r.died = func(any) {
			died = true
			r.restart()
		}
		check(t, r.f.config.Subsystem.AddNamespace(2, [16]byte{0xb}, r.device))
		event := r.admin.run(nvme.Command{Opcode: nvme.AdminAsyncEvent})
		equal(t, "the event", nvme.AsyncEvent(event.Result), nvme.EventNamespaceChanged)
		r.mustAdmin(readLog)
		equal(t, "whether the log names the namespace", le.Uint32(list) == 2 || le.Uint32(list[4:]) == 2, true)
		crash.SetHook(nil)
		if !died {
			equal(t, "whether there were crash points", dieAt > 10, true)
			return
		}
	}
}
