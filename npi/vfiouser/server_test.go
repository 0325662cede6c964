package vfiouser

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/nvme"
)

func TestVersion(t *testing.T) {
	d := startDaemon(t, Options{})
	for offered, want := range map[uint16]uint16{0: 0, 1: 1, 7: 1} {
		c := d.dial(t)
		equal(t, "the errno before the version", unix.Errno(c.call(commandReset, nil).errno), unix.EINVAL)
		equal(t, "the errno for version 1", unix.Errno(c.call(commandVersion, []byte{1, 0, 0, 0}).errno), unix.ENOTSUP)
		a := c.must(commandVersion, le.AppendUint16([]byte{0, 0}, offered))
		equal(t, "the minor version", le.Uint16(a.body[2:]), want)
		text, terminated := bytes.CutSuffix(a.body[versionBytes:], []byte{0})
		equal(t, "whether the capabilities are JSON that ends in NUL", terminated && json.Valid(text), true)
		equal(t, "whether the reply is shorter than QEMU's request", a.size < 150, true)
		check(t, c.conn.Close())
	}
}

func TestDoorbellPageIsOfferedOnlyWhenChosen(t *testing.T) {
	spdkVersion := vmmVersion[:versionBytes]
	for _, c := range []struct {
		choice  Doorbells
		version []byte
		offered bool
	}{
		{DoorbellsAuto, vmmVersion, false}, {DoorbellsAuto, spdkVersion, true},
		{DoorbellsTrapped, spdkVersion, false}, {DoorbellsMapped, vmmVersion, true},
	} {
		client := startDaemon(t, Options{Doorbells: c.choice}).dial(t)
		client.must(commandVersion, c.version)
		a := client.must(commandRegionInfo, regionBody(regionInfoBytes, regionBAR0))
		equal(t, "whether BAR0 can be mapped", le.Uint32(a.body[4:])&regionMappable != 0, c.offered)
		equal(t, "whether a descriptor came", len(a.fds) == 1, c.offered)
	}
}

func TestRegionInfoTakesTwoQueries(t *testing.T) {
	c := startDaemon(t, Options{Doorbells: DoorbellsMapped}).attach(t)
	const flags = regionReadable | regionWritable | regionMappable
	short := c.must(commandRegionInfo, regionBody(regionInfoBytes, regionBAR0))
	equal(t, "the short reply", string(short.body), string(appendUint32s(nil, 64, flags, 0, 0, npi.BAR0Bytes, 0, 0, 0)))
	full := c.must(commandRegionInfo, regionBody(64, regionBAR0))
	equal(t, "the full reply", string(full.body), string(appendUint32s(nil, 64, flags|regionHasCaps, 0, 32, npi.BAR0Bytes, 0, 0, 0,
		0x10001, 0, 1, 0, 0x1000, 0, 0x1000, 0)))
	equal(t, "the error in shrinking the page", unix.Ftruncate(full.fds[0], 0), error(unix.EPERM))
	equal(t, "the size of BAR3", le.Uint64(c.must(commandRegionInfo, regionBody(32, 3)).body[16:]), 0)
}

func TestPostedWritesGetNoReplyAndKeepTheirOrder(t *testing.T) {
	c := startDaemon(t, Options{}).attach(t)
	var wire []byte
	for i := range uint32(1000) {
		wire = append(wire, message(9, commandRegionWrite, flagNoReply, access(regionBAR0, nvme.RegAQA, 4, i))...)
	}
	wire = append(wire, message(9, commandRegionWrite, flagNoReply, access(regionBAR0, 0, 99))...)
	c.write(append(wire, message(9, 99, flagNoReply, nil)...))
	equal(t, "AQA", c.register(nvme.RegAQA), 999)
}

func TestBadRequestsGetAnErrorAndTheConnectionStays(t *testing.T) {
	d := startDaemon(t, Options{})
	c := d.attach(t)
	memory, _ := newMemory(t, nvme.PageBytes)
	event := newEventFD(t)
	const assign = irqDataEventFD | irqActionTrigger
	for name, r := range map[string]struct {
		command uint16
		body    []byte
		fds     []int
		want    unix.Errno
	}{
		"an unknown command":     {16, nil, []int{memory}, unix.ENOTSUP},
		"a DMA read":             {11, make([]byte, 16), nil, unix.ENOTSUP},
		"a short body":           {commandDMAMap, make([]byte, 31), nil, unix.EINVAL},
		"two files":              {commandDMAMap, mapBody(0, 4096), []int{memory, memory}, unix.EINVAL},
		"an eventfd as memory":   {commandDMAMap, mapBody(0, 4096), []int{event}, unix.EBADF},
		"a dirty bitmap":         {commandDMAUnmap, unmapBody(1, 0, 4096), nil, unix.EINVAL},
		"a long read":            {commandRegionRead, access(regionConfig, 0, 1<<31), nil, unix.EINVAL},
		"a write without data":   {commandRegionWrite, access(regionBAR0, 0, 4), nil, unix.EINVAL},
		"region 9":               {commandRegionInfo, regionBody(32, 9), nil, unix.EINVAL},
		"interrupt index 5":      {commandSetIRQs, irqBody(irqDataNone|irqActionTrigger, 5, 0, 0), nil, unix.EINVAL},
		"a range that overflows": {commandSetIRQs, irqBody(assign, irqMSIX, 1<<32-1, 2), nil, unix.EINVAL},
		"a vector too many":      {commandSetIRQs, irqBody(assign, irqMSIX, npi.MaxQueues+1, 1), []int{event}, unix.EINVAL},
		"too few eventfds":       {commandSetIRQs, irqBody(assign, irqMSIX, 0, 2), []int{event}, unix.EINVAL},
		"too few booleans":       {commandSetIRQs, irqBody(irqDataBool|irqActionTrigger, irqMSIX, 0, 2), nil, unix.EINVAL},
		"a file as an eventfd":   {commandSetIRQs, irqBody(assign, irqMSIX, 0, 1), []int{memory}, unix.EBADF},
	} {
		a := c.call(r.command, r.body, r.fds...)
		if unix.Errno(a.errno) != r.want || a.flags != flagReply|flagError || len(a.body) != 0 {
			t.Errorf("%s: got %+v, want errno %d", name, a, r.want)
		}
	}
	for _, wild := range [][]byte{access(regionBAR0, 1<<64-2, 4), access(5, 0, 4), access(regionConfig, npi.ConfigBytes-2, 4)} {
		equal(t, "a wild read", le.Uint32(c.must(commandRegionRead, wild).body[accessBytes:]), 1<<32-1)
	}
	eventually(t, "only the block, the listener and the socket to be stored", func() bool { return d.store.Len() == 3 })
}

func TestBrokenFramingEndsOnlyTheConnection(t *testing.T) {
	d := startDaemon(t, Options{})
	event := newEventFD(t)
	sized := func(size uint32) []byte { return appendUint32s(nil, commandReset<<16, size, 0, 0) }
	for _, misbehave := range []func(*client){
		func(c *client) { c.write(sized(15)) },
		func(c *client) { c.write(sized(maxMessageBytes + 1)) },
		func(c *client) { c.write(message(1, commandReset, flagReply, nil)) },
		func(c *client) {
			fds := make([]int, maxMessageFDs+1)
			for i := range fds {
				fds[i] = event
			}
			c.write(sized(16), fds...)
		},
	} {
		c := d.attach(t)
		misbehave(c)
		c.expectEnd()
	}
	equal(t, "the number of log lines", d.logged("dropped"), 4)
}

func TestDescriptorsFindTheirMessageHoweverTheStreamIsCut(t *testing.T) {
	d := startDaemon(t, Options{})
	c := d.attach(t)
	fd, _ := newMemory(t, nvme.PageBytes)
	for cut := 1; cut <= headerBytes+dmaMapBytes; cut++ {
		address := uint64(cut) << 20
		wire := message(1, commandDMAMap, flagNoReply, mapBody(address, nvme.PageBytes))
		c.write(message(1, commandDMAMap, flagNoReply, mapBody(address+nvme.PageBytes, 100)))
		c.write(wire[:cut], fd)
		c.write(append(wire[cut:], message(1, commandDMAMap, flagNoReply, mapBody(address-nvme.PageBytes, 100))...))
	}
	c.register(nvme.RegVS)
	status := d.server.Status()
	equal(t, "the number of mappings", status.Mappings, 3*48)
	equal(t, "the size of those with a file", status.MappedBytes, 48*nvme.PageBytes)

	all := unmapBody(dmaUnmapAll, 0, 0)
	equal(t, "the reply to an unmap", string(c.must(commandDMAUnmap, all, fd).body), string(all))
	equal(t, "the number of mappings", d.server.Status().Mappings, 0)
}

func TestDescriptorsBehindABacklogFindTheirMessage(t *testing.T) {
	d := startDaemon(t, Options{})
	c := d.attach(t)
	fd, _ := newMemory(t, nvme.PageBytes)
	d.restart(t, func() {
		for i, backlog := range []int{readBytes, 5 * readBytes, 0} {
			c.write(bytes.Repeat(message(1, 99, flagNoReply, nil), backlog/headerBytes))
			c.write(message(1, commandDMAMap, flagNoReply, mapBody(uint64(i)<<20, nvme.PageBytes)), fd)
		}
	})
	c.register(nvme.RegVS)
	equal(t, "the size mapped", d.server.Status().MappedBytes, 3*nvme.PageBytes)
}

func TestRepliesDoNotWaitForTheDevice(t *testing.T) {
	d := startDaemon(t, Options{})
	c := d.open(t, host.Options{})
	buffer, err := c.Alloc(nvme.PageBytes)
	check(t, err)
	for range 2 {
		q, err := c.NewQueue(t.Context(), 4)
		check(t, err)
		d.device.Stall()
		q.Submit(&nvme.Command{Opcode: nvme.OpRead, NSID: 1}, buffer, 0)
		q.Ring()
	}
	eventually(t, "the commands to be fetched", func() bool { return d.device.Stalled() == 2 })
	all, _ := c.Memory()
	check(t, c.VFIO().Unmap(t.Context(), all.Address, uint64(len(all.Bytes))))
	equal(t, "the number of requests in the device", d.device.Stalled(), 0)
	check(t, c.VFIO().Reset(t.Context()))
}

func TestResetKeepsMappings(t *testing.T) {
	d := startDaemon(t, Options{})
	c := d.attach(t).enable()
	c.must(commandReset, nil)
	equal(t, "CSTS", c.register(nvme.RegCSTS), 0)
	equal(t, "the number of mappings", d.server.Status().Mappings, 1)
}

func openDescriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	return len(entries)
}

func TestHostLeavesAndReturns(t *testing.T) {
	d := startDaemon(t, Options{})
	verifier := workload.NewVerifier(workload.VerifyOptions{Commands: 100})
	before := 0
	for i, doorbells := range []host.Doorbells{host.DoorbellsAuto, host.DoorbellsMapped, host.DoorbellsTrapped, host.DoorbellsAuto} {
		c := d.open(t, host.Options{Doorbells: doorbells})
		check(t, verifier.Run(t.Context(), c))
		check(t, verifier.Check(t.Context(), c))
		_, err := c.NewQueue(t.Context(), 4)
		check(t, err)
		c.Abandon()
		eventually(t, "the host's descriptors to go", func() bool { return d.store.Len() == 2 })
		status := d.server.Status()
		equal(t, "whether anything is left", status.Attached || status.Ready || status.Queues+status.Mappings > 0, false)
		if i == 0 {
			before = openDescriptors(t)
		}
	}
	eventually(t, "the descriptors to be closed", func() bool { return openDescriptors(t) <= before })
}

func TestSecondHostIsRefused(t *testing.T) {
	d := startDaemon(t, Options{})
	first := d.attach(t)
	d.dial(t).expectEnd()
	equal(t, "the version register", first.register(nvme.RegVS), nvme.Version14)
}

func TestClientThatStopsReadingHoldsUpOnlyItself(t *testing.T) {
	d := startDaemon(t, Options{})
	c := d.attach(t)
	const requests = 500 // Their replies are far more than a socket holds.
	var wire []byte
	for id := range uint16(requests) {
		wire = append(wire, message(id, commandRegionRead, 0, access(regionConfig, 0, npi.ConfigBytes))...)
	}
	c.write(wire)
	eventually(t, "the socket to fill", func() (full bool) {
		d.server.home.Call(func() { full = d.server.state.unsent() > 0 })
		return full
	})
	d.restart(t, func() {})
	for id := range uint16(requests) {
		equal(t, "the reply's id", c.receive().id, id)
	}
}

func TestDoorbellMessagesAllocateNothing(t *testing.T) {
	d := startDaemon(t, Options{})
	q := d.attach(t).enable()
	wire := bytes.Repeat(message(1, commandRegionWrite, flagNoReply, access(regionBAR0, nvme.RegDoorbells, 4, 0)), 10)
	wire = append(wire, message(1, commandRegionRead, 0, access(regionBAR0, 0, 4))...)
	reply := make([]byte, headerBytes+accessBytes+4)
	var before, after runtime.MemStats
	const rounds = 300
	runtime.ReadMemStats(&before)
	for range rounds {
		_, _ = q.conn.Write(wire)
		_, err := io.ReadFull(q.conn, reply)
		check(t, err)
	}
	runtime.ReadMemStats(&after)
	if count := after.Mallocs - before.Mallocs; count >= rounds/2 {
		t.Fatalf("%d allocations in %d rounds", count, rounds)
	}
}

func TestSocketPath(t *testing.T) {
	d := startDaemon(t, Options{})
	serve := func(path string, options Options) error {
		f, err := d.newFunction(d.pollers, handover.None)
		check(t, err)
		defer f.Close()
		s, err := Serve(f, path, options)
		if err != nil {
			return err
		}
		return s.Close()
	}
	equal(t, "whether a live socket is left alone", errors.Is(serve(d.path, Options{}), unix.EADDRINUSE), true)

	other := d.path + "2"
	check(t, os.WriteFile(other, nil, 0o600))
	equal(t, "whether a file is left alone", errors.Is(serve(other, Options{}), unix.EADDRINUSE), true)
	check(t, os.Remove(other))

	stale, err := newSocket()
	check(t, err)
	check(t, errors.Join(bind(stale, other), unix.Close(stale)))
	check(t, serve(other, Options{}))
	equal(t, "whether Close left the socket", isSocket(other), false)

	equal(t, "whether a long path is explained", strings.Contains(serve(strings.Repeat("x", 108), Options{}).Error(), "107 bytes"), true)
	equal(t, "whether a bad option is refused", serve(other, Options{Doorbells: "loud"}) != nil, true)
}

// FuzzMessages sends a stream in pieces. Each starts with a byte for its length and one that chooses descriptors.
func FuzzMessages(f *testing.F) {
	piece := func(fds byte, command uint16, body []byte) []byte {
		wire := message(1, command, 0, body)
		return append([]byte{byte(len(wire)), fds}, wire...)
	}
	f.Add(bytes.Join([][]byte{
		piece(1, commandDMAMap, mapBody(0, 8192)),
		piece(0, commandRegionWrite, access(regionConfig, 4, 4, 6)),
		piece(0, commandRegionWrite, access(regionBAR0, nvme.RegAQA, 4, 0x30003)),
		piece(0, commandRegionWrite, access(regionBAR0, nvme.RegCC, 4, 0x460001)),
		piece(2, commandSetIRQs, irqBody(irqDataEventFD|irqActionTrigger, irqINTx, 0, 1)),
		piece(0, commandRegionWrite, access(regionBAR0, nvme.RegDoorbells, 4, 2)),
		piece(0, commandDMAUnmap, unmapBody(0, 0, 8192)),
	}, nil), false)
	f.Add(bytes.Join([][]byte{
		piece(0, commandRegionInfo, regionBody(64, 0)),
		piece(0, commandIRQInfo, appendUint32s(nil, 16, 0, irqMSIX, 0)),
		piece(0, commandDeviceInfo, make([]byte, 16)),
		piece(3, commandSetIRQs, irqBody(irqDataEventFD|irqActionTrigger, irqMSIX, 63, 2)),
		piece(0, commandSetIRQs, append(irqBody(irqDataBool|irqActionTrigger, irqMSIX, 63, 2), 0, 1)),
		piece(0, commandRegionRead, access(regionConfig, 0, 256)),
		piece(0, commandReset, nil),
	}, nil), true)

	d := startDaemon(f, Options{})
	f.Fuzz(func(t *testing.T, pieces []byte, mapped bool) {
		memory, _ := newMemory(t, 2*nvme.PageBytes)
		event := newEventFD(t)
		c := d.dial(t)
		if mapped {
			c.must(commandVersion, vmmVersion[:versionBytes])
		} else {
			c.must(commandVersion, vmmVersion)
		}
		read := make(chan error)
		go func() {
			_, err := io.Copy(io.Discard, c.conn)
			read <- err
		}()
		for len(pieces) > 2 {
			wire := pieces[2:min(len(pieces), 3+int(pieces[0]-1))]
			rights := [...][]byte{nil, unix.UnixRights(memory), unix.UnixRights(event), unix.UnixRights(event, event)}[pieces[1]%4]
			_, _, _ = c.conn.WriteMsgUnix(wire, rights, nil) // The server may have had enough.
			pieces = pieces[2+len(wire):]
		}
		_ = c.conn.CloseWrite()
		if err := <-read; errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("the server hangs")
		}
		for deadline := time.Now().Add(patience); d.store.Len() != 2; runtime.Gosched() {
			if time.Now().After(deadline) {
				t.Fatalf("%d descriptors are left in the store", d.store.Len())
			}
		}
	})
}
