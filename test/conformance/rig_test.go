package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller/balance"
)

const (
	page       = nvme.PageBytes
	blockBytes = 512
	// nowhere is an address at which no way in has memory.
	nowhere = 0x7ead << 32
)

// rig is a drive and its host.
type rig struct {
	*testing.T
	ctx   context.Context
	drive *hosttest.Drive
	c     *host.Controller
	ns    *host.Namespace
	io    *host.Queue // made on first use, so that tests of queues start with none
}

// everywhere runs a test over all ways in.
func everywhere(t *testing.T, test func(*rig)) { over(t, hosttest.Ways, test) }

func over(t *testing.T, ways []hosttest.Way, test func(*rig)) {
	for i, way := range affordable(ways) {
		for pollers := 1; pollers <= 2; pollers++ {
			if testing.Short() && pollers != 2-i {
				continue
			}
			t.Run(fmt.Sprintf("%s/%d", way.Name, pollers), func(t *testing.T) {
				all := pollertest.Start(t, pollers) // If there are two, queues keep moving between them.
				test(newRig(t, hosttest.Config{Way: way, Pollers: all, Balancer: balance.New(balance.Config{Pollers: all, Shuffle: time.Millisecond})}))
			})
		}
	}
}

// affordable is all the ways or, in a short run, the first and the last.
func affordable(ways []hosttest.Way) []hosttest.Way {
	if testing.Short() && len(ways) > 2 {
		return []hosttest.Way{ways[0], ways[len(ways)-1]}
	}
	return ways
}

// rounds is n or, in a short run, a tenth of it.
func rounds(n int) int {
	if testing.Short() {
		return (n + 9) / 10
	}
	return n
}

func newRig(t *testing.T, config hosttest.Config) *rig {
	ctx, cancel := context.WithTimeout(t.Context(), 4*hosttest.Patience)
	t.Cleanup(cancel)
	r := &rig{T: t, ctx: ctx, drive: hosttest.Start(t, config)}
	r.attach()
	return r
}

// attach replaces the host, if there is one, as if it had died.
func (r *rig) attach() {
	r.Helper()
	if r.c != nil {
		r.c.Abandon()
	}
	r.c, r.io = r.drive.Open(), nil
	r.ns = r.namespace(1)
}

func (r *rig) reset() {
	r.Helper()
	r.io = nil
	r.must(r.c.Enable(r.ctx))
}

func (r *rig) must(err error) {
	r.Helper()
	hosttest.Must(r, err)
}

func (r *rig) eventually(what string, holds func() bool) {
	r.Helper()
	hosttest.Eventually(r, what, holds)
}

// idle gives the pollers time to fall asleep, and the device time to do what it must not. No test needs it to pass.
func (r *rig) idle() { time.Sleep(3 * time.Millisecond) }

func (r *rig) namespace(nsid uint32) *host.Namespace {
	r.Helper()
	ns, err := r.c.Namespace(r.ctx, nsid)
	r.must(err)
	return ns
}

func (r *rig) alloc(size int) host.Buffer {
	r.Helper()
	buffer, err := r.c.Alloc(size)
	r.must(err)
	return buffer
}

func (r *rig) register(offset uint32, size int) uint64 {
	r.Helper()
	value, err := r.c.ReadRegister(r.ctx, offset, size)
	r.must(err)
	return value
}

func (r *rig) setRegister(offset uint32, size int, value uint64) {
	r.Helper()
	r.must(r.c.WriteRegister(r.ctx, offset, size, value))
}

func (r *rig) awaitFatal() {
	r.Helper()
	r.must(r.c.AwaitStatus(r.ctx, nvme.CSTSFatal, nvme.CSTSFatal))
}

// admin runs an admin command, checks its status and returns its result.
func (r *rig) admin(what string, command nvme.Command, want nvme.Status) uint32 {
	r.Helper()
	completion, err := r.c.Admin(r.ctx, command, nil)
	if _, isStatus := errors.AsType[nvme.StatusError](err); !isStatus {
		r.must(err)
	}
	r.expect(what, completion, want)
	return uint32(completion.Result)
}

func (r *rig) expect(what string, completion nvme.Completion, want nvme.Status) {
	r.Helper()
	if got := completion.Status(); got.Code() != want {
		r.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func (r *rig) queue() *host.Queue {
	r.Helper()
	if r.io == nil {
		var err error
		r.io, err = r.c.NewQueue(r.ctx, 32)
		r.must(err)
	}
	return r.io
}

// run runs an I/O command and checks its status.
func (r *rig) run(what string, command nvme.Command, data host.Buffer, want nvme.Status) nvme.Completion {
	r.Helper()
	completion, err := r.queue().Do(r.ctx, command, data)
	r.must(err)
	r.expect(what, completion, want)
	return completion
}

func (r *rig) write(lba uint64, data []byte) {
	r.Helper()
	buffer := r.alloc(len(data))
	defer r.c.Free(buffer)
	copy(buffer.Bytes, data)
	r.run("write", r.ns.Command(nvme.OpWrite, lba, len(data)/r.ns.BlockBytes), buffer, nvme.Success)
}

func (r *rig) read(lba uint64, size int) []byte {
	r.Helper()
	buffer := r.alloc(size)
	defer r.c.Free(buffer)
	paint(buffer)
	r.run("read", r.ns.Command(nvme.OpRead, lba, size/r.ns.BlockBytes), buffer, nvme.Success)
	return bytes.Clone(buffer.Bytes)
}

// stall leaves count reads of one page each waiting in the device, and returns their identifiers.
func (r *rig) stall(count int, into host.Buffer) (cids []uint16) {
	r.Helper()
	q := r.queue()
	r.drive.Gate.Hold()
	for i := range count {
		command := r.ns.Command(nvme.OpRead, 0, page/blockBytes)
		cids = append(cids, q.Submit(&command, into.Slice(i*page, page), i))
	}
	q.Ring()
	r.eventually("the reads reach the device", func() bool { return r.drive.Gate.Held() == count })
	return cids
}

// collect waits for all outstanding commands, and returns their completions by tag.
func (r *rig) collect() map[int]nvme.Completion {
	r.Helper()
	completions := map[int]nvme.Completion{}
	for r.io.Outstanding() > 0 {
		r.must(r.io.Wait(r.ctx))
		_, err := r.io.Poll(func(tag int, c nvme.Completion) { completions[tag] = c })
		r.must(err)
	}
	return completions
}

// works checks that the drive stores data.
func (r *rig) works() {
	r.Helper()
	data := noise(3 * page)
	r.write(9, data)
	if !bytes.Equal(r.read(9, len(data)), data) {
		r.Error("a read does not return what was written")
	}
}

// verifyInBackground runs a verified load until the returned function is called, which then checks all of it.
func (r *rig) verifyInBackground(options workload.VerifyOptions) (progress, finish func()) {
	v := workload.NewVerifier(options)
	ctx, cancel := context.WithCancel(r.ctx)
	ended := make(chan struct{})
	var err error
	go func() {
		defer close(ended)
		err = v.Run(ctx, r.c)
	}()
	stop := func() {
		cancel()
		<-ended
	}
	r.Cleanup(stop)
	progress = func() {
		r.Helper()
		goal := v.Stats().Commands() + 20
		r.eventually("the verified load advances", func() bool {
			select {
			case <-ended:
				r.Fatalf("the verified load ended: %v", err)
			default:
			}
			return v.Stats().Commands() >= goal
		})
	}
	return progress, func() {
		r.Helper()
		stop()
		r.must(err)
		r.must(v.Check(r.ctx, r.c))
	}
}

func (r *rig) newCQ(id uint16, entries int) *host.CompletionRing {
	r.Helper()
	cq := r.c.NewCompletionRing(id, r.alloc(entries*nvme.CompletionBytes))
	r.must(cq.RouteInterrupt(r.ctx))
	r.admin("create a completion queue", cq.CreateCommand(), nvme.Success)
	return cq
}

func (r *rig) newSQ(id, cqID uint16, entries int) *host.SubmissionRing {
	r.Helper()
	sq := r.c.NewSubmissionRing(id, r.alloc(entries*nvme.CommandBytes))
	r.admin("create a submission queue", sq.CreateCommand(cqID), nvme.Success)
	return sq
}

// pop waits for a completion, and does not ring the doorbell.
func (r *rig) pop(cq *host.CompletionRing) nvme.Completion {
	r.Helper()
	r.must(cq.Wait(r.ctx))
	completion, _ := cq.Pop()
	return completion
}

func flushes(sq *host.SubmissionRing, count int) {
	for cid := range count {
		sq.Push(&nvme.Command{Opcode: nvme.OpFlush, NSID: 1, CID: uint16(cid)})
	}
	sq.Ring()
}

func setFeature(id uint8, value uint32) nvme.Command {
	return nvme.Command{Opcode: nvme.AdminSetFeatures, CDW10: uint32(id), CDW11: value}
}

func getFeature(id uint8, selector uint32) nvme.Command {
	return nvme.Command{Opcode: nvme.AdminGetFeatures, CDW10: uint32(id), CDW11: selector}
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size), byte(size >> 8), byte(size >> 16)}).Read(data)
	return data
}

const paintByte = 0xa5

// paint marks memory, so that painted can tell whether the device has written to it.
func paint(b host.Buffer) { copy(b.Bytes, bytes.Repeat([]byte{paintByte}, len(b.Bytes))) }

func painted(b host.Buffer) bool { return bytes.Count(b.Bytes, []byte{paintByte}) == len(b.Bytes) }

func zero(data []byte) bool { return bytes.Count(data, []byte{0}) == len(data) }
