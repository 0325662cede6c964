package nvmf_test

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/internal/devicetest"
	"github.com/npid-project/npid/poller"
)

const (
	testNQN    = "nqn.2026-01.test:subsystem"
	blockBytes = 512
	diskBlocks = 2048
)

// rig is a controller on a poller that the test turns, with a clock that the test sets.
type rig struct {
	testing.TB
	now        time.Duration
	poller     *poller.Poller
	subsystem  *nvmf.Subsystem
	controller *nvmf.Controller
	queue      *nvmf.Queue
	devices    []*devicetest.Device
}

// newRig returns a rig with the given number of namespaces.
func newRig(t testing.TB, namespaces int, config nvmf.ControllerConfig) *rig {
	t.Helper()
	g := &rig{TB: t}
	var err error
	g.poller, err = poller.New(poller.Config{Driver: pollertest.SteppedDriver(t), Clock: func() time.Duration { return g.now }})
	g.must(err)
	g.subsystem, err = nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: testNQN})
	g.must(err)
	for range 4 {
		g.devices = append(g.devices, devicetest.New(t, blockBytes, diskBlocks))
	}
	t.Cleanup(func() {
		g.whileTurning(g.subsystem.Close)
		g.poller.Close()
	})
	for i := range namespaces {
		g.add(uint32(i + 1))
	}
	g.controller = g.subsystem.NewController(g.poller, config)
	return g
}

func (g *rig) must(err error) {
	if err != nil {
		g.Helper()
		g.Fatal(err)
	}
}

func idOf(nsid uint32) [16]byte { return [16]byte{0: 0xa0, 15: byte(nsid)} }

func (g *rig) add(nsid uint32) {
	g.must(g.subsystem.AddNamespace(nsid, idOf(nsid), g.devices[nsid-1]))
	g.settle()
}

func (g *rig) remove(nsid uint32) {
	var err error
	g.whileTurning(func() { err = g.subsystem.RemoveNamespace(nsid) })
	g.must(err)
}

func (g *rig) change(nsid uint32, edit func(*bdev.Info)) {
	g.devices[nsid-1].Change(edit)
	g.subsystem.NamespaceChanged(nsid)
	g.settle()
}

func withCache(info *bdev.Info) { info.WriteCache = true }

func (g *rig) settle() {
	for g.poller.Turn() {
		continue
	}
}

// whileTurning runs a control-plane call, which waits for the poller.
func (g *rig) whileTurning(call func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		call()
	}()
	for {
		select {
		case <-done:
			g.settle()
			return
		default:
			g.poller.Turn()
			runtime.Gosched()
		}
	}
}

// exchange is a request with its data, and its own transport.
type exchange struct {
	nvmf.Request
	data        []byte
	mapStatus   nvme.Status
	completions int
}

func newExchange(command nvme.Command, data []byte) *exchange {
	x := &exchange{data: data}
	x.Command, x.Transport = command, x
	return x
}

func (x *exchange) Map(r *nvmf.Request, length int, _ bool) nvme.Status {
	if length < 1 || length > bdev.MaxTransferBytes {
		panic("mapped length is out of range")
	}
	r.Region = accel.Region{Bytes: x.data}
	r.Data().AppendCopy(&r.Region)
	return x.mapStatus
}

func (x *exchange) Complete(*nvmf.Request) { x.completions++ }

func (g *rig) admin(command nvme.Command, data []byte) *exchange {
	x := newExchange(command, data)
	g.controller.Admin(&x.Request)
	g.settle()
	return x
}

func (g *rig) ioQueue() *nvmf.Queue {
	if g.queue == nil {
		g.queue = g.controller.NewQueue(g.poller, 1)
	}
	return g.queue
}

func (g *rig) io(command nvme.Command, data []byte) *exchange {
	x := newExchange(command, data)
	g.ioQueue().Execute(&x.Request)
	g.settle()
	return x
}

func (g *rig) expect(x *exchange, want nvme.Status) *exchange {
	if x.completions != 1 || x.Status.Code() != want {
		g.Helper()
		g.Fatalf("opcode %#x completed %d times with %v, want once with %v", x.Command.Opcode, x.completions, x.Status, want)
	}
	return x
}

func (g *rig) ok(x *exchange) *exchange {
	g.Helper()
	return g.expect(x, nvme.Success)
}

func (g *rig) pending(x *exchange) {
	if x.completions != 0 {
		g.Helper()
		g.Fatalf("opcode %#x completed early with %v and result %#x", x.Command.Opcode, x.Status, x.Result)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	if got != want {
		t.Helper()
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

// dirty returns a buffer in which any byte that is left unwritten shows.
func dirty(length int) []byte { return bytes.Repeat([]byte{0xee}, length) }

func noise(seed byte, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func identifyCommand(cns uint8, nsid uint32) nvme.Command {
	return nvme.Command{Opcode: nvme.AdminIdentify, NSID: nsid, CDW10: uint32(cns)}
}

func (g *rig) identify(cns uint8, nsid uint32) []byte {
	g.Helper()
	return g.ok(g.admin(identifyCommand(cns, nsid), dirty(nvme.IdentifyBytes))).data
}

func decode[T any](g *rig, wire []byte) (layout T) {
	g.must(nvme.Unmarshal(wire, &layout))
	return layout
}

func (g *rig) identity() nvme.IdentifyController {
	return decode[nvme.IdentifyController](g, g.identify(nvme.CNSController, 0))
}

func (g *rig) log(page uint8, length int) []byte {
	g.Helper()
	return g.ok(g.admin(nvme.GetLogPage(page, nvme.AllNamespaces, 0, length), dirty(length))).data
}

func (g *rig) smart() nvme.SMARTLog {
	return decode[nvme.SMARTLog](g, g.log(nvme.LogSMART, nvme.SMARTLogBytes))
}

func setFeature(id uint8, value uint32) nvme.Command {
	return nvme.Command{Opcode: nvme.AdminSetFeatures, CDW10: uint32(id), CDW11: value}
}

func getFeature(id uint8, selection, argument uint32) nvme.Command {
	return nvme.Command{Opcode: nvme.AdminGetFeatures, CDW10: selection<<8 | uint32(id), CDW11: argument}
}

func blockCommand(opcode uint8, lba uint64, blocks uint32) nvme.Command {
	command := nvme.Command{Opcode: opcode, NSID: 1}
	command.SetRange(lba, blocks)
	return command
}

func deallocate(ranges ...nvme.DSMRange) (nvme.Command, []byte) {
	command := nvme.Command{Opcode: nvme.OpDatasetManagement, NSID: 1, CDW10: uint32(len(ranges) - 1), CDW11: nvme.DSMDeallocate}
	return command, nvme.Marshal(ranges)
}

// nsids decodes a list that ends at its first zero.
func nsids(list []byte) (ids [4]uint32) {
	for i := range ids {
		ids[i] = binary.LittleEndian.Uint32(list[4*i:])
	}
	return ids
}
