package model

import (
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestNSIDIsReusedOnlyAfterTheHostHasSeenItGo(t *testing.T) {
	r := newRig(t)
	created, err := r.CreateDevice(r.ctx, r.pcie("", ""), r.attachment(0, 0))
	r.must(err)
	d, err := r.findDevice(created.Name)
	r.must(err)
	host := r.host(created)
	_, err = host.Namespace(r.ctx, 1)
	r.must(err)
	r.must(r.Detach(r.ctx, r.id(0), ""))
	r.publish(func() { d.record.Quarantined[1] = store.Quarantine{ID: r.id(0), At: time.Now().Add(-time.Hour)} })

	choose := func(id uuid.UUID, want uint32) {
		t.Helper()
		if got, err := r.chooseNSID(d, id, 0); got != want {
			t.Errorf("the NSID is %d (%v), want %d", got, err, want)
		}
	}
	choose(r.id(1), 2)
	choose(r.id(0), 1)
	r.want(errorOf(r.chooseNSID(d, r.id(1), 1)), FailedPrecondition, "rescan")
	narrow := *d.kind
	narrow.maxVolumes = 1
	r.want(errorOf(r.chooseNSID(&device{kind: &narrow, front: d.front, record: d.record}, r.id(1), 0)), FailedPrecondition, "every free NSID")

	_, err = host.ActiveNamespaces(r.ctx)
	r.must(err)
	choose(r.id(1), 1)
}

func TestLimitWarnsOnlyIfFullQueuesOutlastLinuxsTimeout(t *testing.T) {
	for _, c := range []struct {
		mebibytes      uint64
		queues, warned int
	}{{0, 64, 0}, {4, 1, 1}, {5, 1, 0}, {5, 2, 1}, {100, 16, 0}} {
		if got := limitWarnings(&npidv1.Limits{WriteBytesPerSecond: new(c.mebibytes << 20)}, c.queues); len(got) != c.warned {
			t.Errorf("%d MiB/s over %d queues: %q", c.mebibytes, c.queues, got)
		}
	}
}

func TestDefaultRetriesOutlastTenMinutes(t *testing.T) {
	if got := retryTime(new(npidv1.PcieSpec), 27*time.Second); got != 465*time.Second {
		t.Errorf("the delays add up to %v", got)
	}
}
