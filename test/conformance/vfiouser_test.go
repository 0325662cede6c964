package conformance

import (
	"bytes"
	"encoding/binary"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/internal/host/vfio"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/nvme"
)

var (
	vfioWays = []hosttest.Way{hosttest.Shadow, hosttest.Trapped, hosttest.Mapped}
	vmWay    = []hosttest.Way{hosttest.Shadow}
)

const (
	extraAddress = 1 << 40
	extraBytes   = 64 << 10
)

// mapExtra shows the device some more memory, painted.
func (r *rig) mapExtra(address uint64, access uint32) (host.Buffer, *os.File) {
	r.Helper()
	file, memory, err := host.NewSharedMemory(extraBytes)
	r.must(err)
	r.Cleanup(func() {
		_ = unix.Munmap(memory)
		_ = file.Close()
	})
	r.must(r.c.VFIO().Map(r.ctx, int(file.Fd()), address, extraBytes, access))
	buffer := host.Buffer{Address: address, Bytes: memory}
	paint(buffer)
	return buffer, file
}

func TestMappingsKeepTheirPermissions(t *testing.T) {
	over(t, vmWay, func(r *rig) {
		low, _ := r.mapExtra(extraAddress, vfio.DMARead|vfio.DMAWrite)
		rom, _ := r.mapExtra(extraAddress+extraBytes, vfio.DMARead)
		r.must(r.c.VFIO().Map(r.ctx, -1, nowhere, extraBytes, vfio.DMARead|vfio.DMAWrite))
		command := r.ns.Command(nvme.OpWrite, 0, 2*page/blockBytes)
		command.SetSGL(nvme.SGLDescriptor{Address: rom.Address - page, Length: 2 * page})
		r.run("write across two mappings", command, host.Buffer{}, nvme.Success)
		if !bytes.Equal(r.read(0, 2*page), low.Bytes[:2*page]) {
			r.Error("wrong data")
		}
		r.run("read into read-only memory", r.ns.Command(nvme.OpRead, 99, 1), rom.Slice(0, blockBytes), nvme.DataTransferError)
		r.run("read into memory with no file", r.ns.Command(nvme.OpRead, 0, 1), host.Buffer{Address: nowhere, Bytes: make([]byte, blockBytes)}, nvme.DataTransferError)
		r.works()
	})
}

func TestBAR0IsLargeEnoughForWindows(t *testing.T) {
	over(t, vmWay, func(r *rig) {
		request := binary.LittleEndian.AppendUint32(nil, 32)
		reply, err := r.c.VFIO().Call(r.ctx, vfio.CmdRegionInfo, append(request, make([]byte, 28)...))
		r.must(err)
		if size := binary.LittleEndian.Uint64(reply.Body[16:]); size < 16<<10 {
			r.Errorf("BAR0 has %d bytes", size)
		}
	})
}

func TestFunctionLevelReset(t *testing.T) {
	over(t, vmWay, func(r *rig) {
		const express, capable, initiate = 0x10, 1 << 28, 1 << 15
		conn := r.c.VFIO()
		at, err := host.FindCapability(r.ctx, conn, express)
		r.must(err)
		if capabilities, err := conn.Read(r.ctx, vfio.RegionConfig, at+4, 4); err != nil || capabilities&capable == 0 {
			r.Fatalf("device capabilities are %#x, %v", capabilities, err)
		}
		buffer := r.alloc(page)
		paint(buffer)
		r.stall(1, buffer)
		r.must(conn.Write(r.ctx, vfio.RegionConfig, at+8, 2, initiate))
		r.drive.Gate.Release()
		if r.register(nvme.RegCC, 4) != 0 || r.register(nvme.RegCSTS, 4) != 0 || !painted(buffer) {
			r.Error("the controller went on")
		}
	})
}

func TestINTxIsLevelTriggered(t *testing.T) {
	over(t, []hosttest.Way{hosttest.Trapped}, func(r *rig) {
		r.c.Abandon()
		r.c = r.drive.Open(func(o *host.Options) { o.Poll = true })
		conn := r.c.VFIO()
		line, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		r.must(err)
		defer unix.Close(line)
		fired := func() bool {
			_, err := unix.Read(line, make([]byte, 8))
			return err == nil
		}
		unmask := func() { r.must(conn.SetIRQs(r.ctx, vfio.IRQDataNone|vfio.IRQUnmask, vfio.IRQINTx, 0, 1)) }
		quiet := func(when string) {
			if r.idle(); fired() {
				r.Errorf("the line rose %s", when)
			}
		}
		cq := r.c.NewCompletionRing(1, r.alloc(page))
		create := cq.CreateCommand()
		create.CDW11 |= 2 // interrupts, on vector 0
		r.admin("create", create, nvme.Success)
		sq := r.newSQ(1, 1, 8)
		r.must(conn.Write(r.ctx, vfio.RegionConfig, 4, 2, 6))
		r.must(conn.SetIRQs(r.ctx, vfio.IRQDataEventFD|vfio.IRQTrigger, vfio.IRQINTx, 0, 1, line))

		r.setRegister(nvme.RegINTMS, 4, 1)
		unmask()
		r.idle()
		fired()
		flushes(sq, 1)
		r.must(cq.Wait(r.ctx))
		quiet("under INTMS")
		r.setRegister(nvme.RegINTMC, 4, 1)
		r.eventually("the line rises after INTMC", fired)
		unmask()
		r.eventually("the line rises again for an entry that is unread", fired)
		r.pop(cq)
		cq.Ring()
		unmask()
		quiet("with the queue empty")
	})
}

func TestContainMemoryUnmappedInMidFlight(t *testing.T) {
	contain(t, vfioWays, func(o offender) {
		extra, _ := o.mapExtra(extraAddress, vfio.DMARead|vfio.DMAWrite)
		o.stall(4, extra)
		o.must(o.c.VFIO().Unmap(o.ctx, extraAddress, extraBytes)) // It must not wait for the device.
		o.drive.Gate.Release()
		for _, completion := range o.collect() {
			o.expect("read", completion, nvme.DataTransferError)
		}
		if !painted(extra) {
			o.Error("the controller wrote to memory that it had given back")
		}
	})
}

func TestContainQueuesUnmappedAndMappedAgain(t *testing.T) {
	contain(t, vfioWays, func(o offender) {
		o.works()
		memory, file := o.c.Memory()
		o.must(o.c.VFIO().Unmap(o.ctx, memory.Address, uint64(len(memory.Bytes))))
		o.neighbourAdvances()
		o.must(o.c.VFIO().Map(o.ctx, int(file.Fd()), memory.Address, uint64(len(memory.Bytes)), vfio.DMARead|vfio.DMAWrite))
	})
}

func TestContainEndlessMappings(t *testing.T) {
	contain(t, vmWay, func(o offender) {
		mapsAnotherFile := func(address uint64) bool {
			file, memory, err := host.NewSharedMemory(extraBytes)
			o.must(err)
			defer file.Close()
			o.must(unix.Munmap(memory))
			return o.c.VFIO().Map(o.ctx, int(file.Fd()), address, extraBytes, vfio.DMARead) == nil
		}
		var accepted uint64
		for mapsAnotherFile(extraAddress + 2*accepted*extraBytes) {
			if accepted++; accepted > npi.MaxMappings {
				o.Fatal("there is no limit")
			}
		}
		for _, bad := range [][2]uint64{{1<<64 - page, 2 * page}, {nowhere, 0}, {nowhere, 1 << 62}} {
			o.attach()
			if _, file := o.c.Memory(); o.c.VFIO().Map(o.ctx, int(file.Fd()), bad[0], bad[1], vfio.DMARead) == nil {
				o.Errorf("mapped %#x bytes at %#x", bad[1], bad[0])
			}
		}
	})
}

// dialRaw replaces the host with a bare socket that has sent its first message and reads nothing.
func (o offender) dialRaw() *net.UnixConn {
	o.c.Abandon()
	o.drive.AwaitVacancy()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: o.drive.Path})
	o.must(err)
	o.Cleanup(func() { _ = conn.Close() })
	o.must(conn.SetDeadline(time.Now().Add(hosttest.Patience)))
	_, err = conn.Write(vfio.AppendMessage(nil, 0, vfio.CmdVersion, 0, vfio.VersionBody(true)))
	o.must(err)
	o.eventually("the socket is served", func() bool { return o.drive.Status().Attached })
	return conn
}

// flood sends a message over and over, while the neighbour must advance.
func (o offender) flood(conn net.Conn, message []byte) {
	var flooding sync.WaitGroup
	defer flooding.Wait()
	defer conn.Close()
	flooding.Go(func() {
		for batch := bytes.Repeat(message, 512); ; {
			if _, err := conn.Write(batch); err != nil {
				return
			}
		}
	})
	for range 5 {
		o.neighbourAdvances()
	}
}

func TestContainFloodsFromAClientThatDoesNotRead(t *testing.T) {
	doorbell := append(vfio.AppendAccess(nil, vfio.RegionBAR0, nvme.RegDoorbells, 4), 1, 0, 0, 0)
	contain(t, vmWay, func(o offender) {
		for _, message := range [][]byte{
			vfio.AppendMessage(nil, 1, vfio.CmdRegionRead, 0, vfio.AppendAccess(nil, vfio.RegionConfig, 0, 4096)),
			vfio.AppendMessage(nil, 1, vfio.CmdRegionWrite, vfio.FlagNoReply, doorbell),
			vfio.AppendMessage(nil, 1, vfio.CmdReset, vfio.FlagNoReply, nil),
			vfio.AppendMessage(nil, 1, 0x7777, vfio.FlagNoReply, nil),
			noise(64),
		} {
			o.flood(o.dialRaw(), message)
		}
		o.attach()
	})
}

func openDescriptors(t testing.TB) int {
	entries, err := os.ReadDir("/proc/self/fd")
	hosttest.Must(t, err)
	return len(entries)
}

func TestContainBrokenMessages(t *testing.T) {
	contain(t, vmWay, func(o offender) {
		huge := vfio.AppendMessage(nil, 1, vfio.CmdRegionWrite, 0, nil)
		binary.LittleEndian.PutUint32(huge[4:], 1<<32-1)
		for _, fragment := range [][]byte{huge, huge[:7], make([]byte, 16)} {
			conn := o.dialRaw()
			_, err := conn.Write(fragment)
			o.must(err)
			o.neighbourAdvances()
			o.must(conn.Close())
		}
		o.attach()
	})
}

func TestContainUnwantedDescriptors(t *testing.T) {
	contain(t, vmWay, func(o offender) {
		_, file := o.c.Memory()
		fd, before := int(file.Fd()), openDescriptors(o)
		for range 100 {
			// It may answer or refuse, so long as it keeps none.
			_, _ = o.c.VFIO().Call(o.ctx, vfio.CmdDeviceInfo, append([]byte{16}, make([]byte, 15)...), fd, fd, fd, fd)
		}
		o.eventually("the descriptors are closed", func() bool { return openDescriptors(o) <= before+4 })
		o.attach()
	})
}

// A write to a full pipe that blocks would hold up the poller for ever.
func TestContainAnInterruptThatIsNoEventFD(t *testing.T) {
	contain(t, vmWay, func(o offender) {
		var pipe [2]int
		o.must(unix.Pipe2(pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK))
		defer unix.Close(pipe[0])
		defer unix.Close(pipe[1])
		for full := error(nil); full == nil; {
			_, full = unix.Write(pipe[1], make([]byte, page))
		}
		o.interruptThrough(pipe[1])
	})
}

// So would a write to an eventfd whose counter is full.
func TestContainAFullEventFD(t *testing.T) {
	contain(t, vmWay, func(o offender) {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		o.must(err)
		defer unix.Close(fd)
		_, err = unix.Write(fd, binary.LittleEndian.AppendUint64(nil, 1<<64-2))
		o.must(err)
		o.interruptThrough(fd)
	})
}

func (o offender) interruptThrough(fd int) {
	defer unix.Read(fd, make([]byte, 8)) //nolint:errcheck // It frees a poller that did get stuck, so that the test can fail.
	q := o.queue()
	_ = o.c.VFIO().SetIRQs(o.ctx, vfio.IRQDataEventFD|vfio.IRQTrigger, vfio.IRQMSIX, 1, 1, fd) // It may refuse.
	o.must(unix.SetNonblock(fd, false))
	flushes(q.SQ, 1)
	o.eventually("the flush completes", q.CQ.Ready)
	o.neighbourAdvances()
	o.attach()
}
