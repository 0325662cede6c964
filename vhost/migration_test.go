package vhost

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/virtio"
	"github.com/npid-project/npid/nvme"
)

func (r *rig) stopInBackground() <-chan uint16 {
	stopped := make(chan uint16, 1)
	go func() {
		base, err := r.conn.Stop(r.ring)
		if err != nil {
			r.t.Error(err)
		}
		stopped <- base
	}()
	return stopped
}

func (r *rig) shareLog(bytes uint64) []byte {
	file, log, err := host.NewSharedMemory(int(bytes))
	must(r.t, err)
	defer file.Close()
	_, _, err = r.conn.Ask(virtio.SetLogBase, virtio.Pack(bytes, uint64(0)), int(file.Fd()))
	must(r.t, err)
	return log
}

func (r *rig) logAll() {
	must(r.t, r.conn.Tell(virtio.SetFeatures, virtio.Pack(r.conn.Features|virtio.LogAll)))
}

const logBytes = memoryBytes / pageBytes / 8

func expectDirty(t *testing.T, log []byte, want ...int) {
	t.Helper()
	var dirty []int
	for page := range 8 * logBytes {
		if log[page/8]>>(page%8)&1 != 0 {
			dirty = append(dirty, page*pageBytes)
		}
	}
	if !slices.Equal(dirty, want) {
		t.Errorf("the dirty pages are %#x, want %#x", dirty, want)
	}
}

func TestEveryPageThatTheDeviceWritesIsLogged(t *testing.T) {
	r := newRig(t)
	r.storage.with(func() { r.storage.holding = true })
	r.send(0, typeRead, 0, writable(dataAt+4000, 512), writable(0x40000, 512)) // It begins before the log.
	r.storage.await(t, "the read", func() bool { return len(r.storage.held) == 1 })
	r.shareLog(logBytes)
	r.logAll()
	log := r.shareLog(logBytes)
	r.replace()
	r.storage.release()
	r.next()
	r.succeed(typeWrite, 0, readable(0x50000, 512))
	<-r.stopInBackground()
	expectDirty(t, log, virtio.UsedAt(ringSize), statusesAt, dataAt, dataAt+pageBytes, 0x40000)
}

func TestARingThatStartsInAMigrationWaitsForTheNewLog(t *testing.T) {
	r := newRig(t)
	r.shareLog(logBytes)
	r.logAll()
	base := <-r.stopInBackground()
	r.send(0, typeRead, 0, writable(dataAt, 512))
	r.start(base)
	log := r.shareLog(logBytes)
	r.next()
	<-r.stopInBackground()
	expectDirty(t, log, virtio.UsedAt(ringSize), statusesAt, dataAt)
}

func TestALogThatIsTooShortStopsTheQueue(t *testing.T) {
	r := newRig(t)
	r.shareLog(8)
	r.logAll()
	r.do(typeRead, 0, writable(memoryBytes-512, 512))
	if failure := r.device.Status().Failure; !strings.Contains(failure, "dirty log") {
		t.Errorf("the failure is %q", failure)
	}
}

func TestAStopEndsWritesThenFlushesThenAsksTheOwner(t *testing.T) {
	events, proceed := make(chan string, 8), make(chan struct{})
	r := newDevice(t, 512, Config{
		Stopped: func(ctx context.Context) error { events <- "stopped"; return await(ctx, proceed) },
	}).attach(usualFeatures).start(0)
	r.hold(2)
	stopped := r.stopInBackground()
	r.storage.with(func() { r.storage.failWith = nvme.NamespaceNotReady })
	r.storage.release()
	r.storage.await(t, "the flush to be retried", func() bool { return r.storage.seen.flushes >= 2 })
	if len(events) != 0 || !r.ring.Ready() {
		t.Error("the order is not writes, flush, owner")
	}
	r.storage.with(func() { r.storage.failWith = nvme.Success })
	if event := <-events; event != "stopped" || len(stopped) != 0 {
		t.Errorf("%s, and the stop was answered %d times", event, len(stopped))
	}
	close(proceed)
	r.next()
	r.next()
	r.start(<-stopped).succeed(typeFlush, 0) // as after a migration that failed
	if <-r.stopInBackground(); len(events) != 1 {
		t.Error("the owner did not hear of the second stop")
	}
}

func TestTheGuestHearsOfAFlushThatFailedInAStop(t *testing.T) {
	r := newRig(t)
	r.storage.with(func() { r.storage.failWith = nvme.WriteFault })
	if _, err := r.conn.Stop(r.ring); err == nil {
		t.Fatal("the stop succeeded")
	}
	r.storage.with(func() { r.storage.failWith = nvme.Success })
	r.replace()
	r.replace()
	if r.attach(usualFeatures).start(0).do(typeFlush, 0) != statusIOError {
		t.Error("the guest's flush succeeded")
	}
	r.succeed(typeFlush, 0)
	r.replace()
	r.succeed(typeFlush, 0)
}

func TestStatusShowsAMigration(t *testing.T) {
	r := newRig(t)
	if r.device.Status().Migrating {
		t.Error("it migrates before the front end asks for the log")
	}
	r.logAll()
	r.shareLog(logBytes) // Its reply shows that the features have been set.
	if !r.device.Status().Migrating {
		t.Error("it does not migrate")
	}
}
