package vfiouser

import (
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// watchedStore has every poller take a turn within each change, so one that made the change would hang.
type watchedStore struct {
	handover.Store
	pollers []*poller.Poller
	puts    atomic.Int64
}

func (s *watchedStore) awaitPollers() {
	for _, p := range s.pollers {
		p.Call(func() {})
	}
}

func (s *watchedStore) Put(name string, fd int) error {
	s.awaitPollers()
	s.puts.Add(1)
	return s.Store.Put(name, fd)
}

func (s *watchedStore) Remove(name string) {
	s.awaitPollers()
	s.Store.Remove(name)
}

func serveWatched(t *testing.T, pollers []*poller.Poller) (*daemon, *watchedStore) {
	d := newDaemon(t)
	store := &watchedStore{Store: d.store, pollers: pollers}
	f, err := d.newFunction(pollers, store)
	check(t, err)
	d.server, err = Serve(f, d.path, Options{})
	check(t, err)
	t.Cleanup(func() { check(t, d.server.Close()) })
	return d, store
}

func TestPollersGoOnWhileTheStoreIsBusy(t *testing.T) {
	d, _ := serveWatched(t, pollertest.Start(t, 2))
	c := d.attach(t).enable()
	c.must(commandSetIRQs, irqBody(irqDataEventFD|irqActionTrigger, irqMSIX, 0, 1), newEventFD(t))
	c.complete()
	c.must(commandSetIRQs, irqBody(irqDataNone|irqActionTrigger, irqMSIX, 0, 0))
	c.must(commandDMAUnmap, unmapBody(dmaUnmapAll, 0, 0))
	check(t, c.conn.Close())
	eventually(t, "the host's descriptors to go", func() bool { return d.store.Len() == 2 })
}

func TestMappingsOfOneFileSpareTheStore(t *testing.T) {
	const mappings = 1000
	d, store := serveWatched(t, pollertest.Start(t, 1))
	c := d.attach(t)
	fd, _ := newMemory(t, nvme.PageBytes)
	for i := range uint64(mappings) {
		c.must(commandDMAMap, mapBody(i*nvme.PageBytes, nvme.PageBytes), fd)
	}
	if puts := store.puts.Load(); puts > mappings/2 {
		t.Errorf("%d descriptors were stored", puts)
	}
	eventually(t, "only the block, the sockets and the file to be stored", func() bool { return d.store.Len() == 4 })
}

func TestDevicesShareTheirPollersAIOContexts(t *testing.T) {
	contexts := func() int {
		maps, err := os.ReadFile("/proc/self/maps")
		check(t, err)
		return strings.Count(string(maps), "/[aio]")
	}
	before, pollers := contexts(), pollertest.Start(t, 2)
	for range 16 {
		d, _ := serveWatched(t, pollers)
		c, event := d.attach(t).enable(), newEventFD(t)
		c.must(commandSetIRQs, irqBody(irqDataEventFD|irqActionTrigger, irqMSIX, 0, 1), event)
		c.complete()
		eventually(t, "an interrupt", func() bool { return signalled(event) })
	}
	if added := contexts() - before; added > len(pollers) {
		t.Errorf("16 devices on 2 pollers took %d contexts", added)
	}
}

func TestHostThatGaveUpOnRepliesIsReportedUntilItLeaves(t *testing.T) {
	d := startDaemon(t, Options{})
	c := d.attach(t)
	equal(t, "whether a healthy host is lost", d.server.Status().HostLost, false)
	d.restart(t, func() {
		c.write(message(1, commandRegionRead, 0, access(regionBAR0, nvme.RegCSTS, 4)))
		check(t, c.conn.CloseRead())
	})
	for range 2 {
		equal(t, "whether the host is lost", d.server.Status().HostLost, true)
		d.restart(t, func() {})
	}
	check(t, c.conn.Close())
	eventually(t, "the host to go", func() bool { s := d.server.Status(); return !s.Attached && !s.HostLost })
}
