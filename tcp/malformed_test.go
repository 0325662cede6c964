package tcp

import (
	"bytes"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// inFlight is one command of each kind, all sent.
type inFlight struct {
	read, write, small uint16
	all                []*transfer
}

func (r *rig) startEachKind() (f inFlight) {
	f.all = make([]*transfer, 3)
	f.all[0], f.read = r.start(nvme.OpRead, make([]byte, 1024))
	f.all[1], f.write = r.start(nvme.OpWrite, make([]byte, 8192))
	f.all[2], f.small = r.start(nvme.OpWrite, make([]byte, 512))
	return f
}

func TestMalformedPDUEndsTheConnection(t *testing.T) {
	data := make([]byte, maxTransferBytes+512)
	for name, c := range map[string]struct {
		send func(*rig, inFlight)
		want pdu.FatalStatus
	}{
		"damaged header":        {func(r *rig, f inFlight) { r.respond(f.small, 0)[9] ^= 1 }, pdu.HeaderDigestError},
		"unknown type":          {func(r *rig, f inFlight) { r.respond(f.small, 0)[0] = 0x0b }, pdu.InvalidHeaderField},
		"unknown id":            {func(r *rig, _ inFlight) { r.respond(0xffff, 0) }, pdu.InvalidHeaderField},
		"id of a free slot":     {func(r *rig, _ inFlight) { r.ask(5, 0, 0, 512) }, pdu.InvalidHeaderField},
		"data for a write":      {func(r *rig, f inFlight) { r.give(f.write, 0, data[:512], 0) }, pdu.SequenceError},
		"R2T for a read":        {func(r *rig, f inFlight) { r.ask(f.read, 0, 0, 512) }, pdu.SequenceError},
		"R2T for capsule data":  {func(r *rig, f inFlight) { r.ask(f.small, 0, 0, 512) }, pdu.SequenceError},
		"empty R2T":             {func(r *rig, f inFlight) { r.ask(f.write, 0, 0, 0) }, pdu.DataOutOfRange},
		"R2T past the end":      {func(r *rig, f inFlight) { r.ask(f.write, 0, 0, 8193) }, pdu.DataOutOfRange},
		"R2T that overflows":    {func(r *rig, f inFlight) { r.ask(f.write, 0, 0, -1) }, pdu.DataOutOfRange},
		"R2T that skips":        {func(r *rig, f inFlight) { r.ask(f.write, 0, 512, 512) }, pdu.DataOutOfRange},
		"data past the end":     {func(r *rig, f inFlight) { r.give(f.read, 0, data[:1025], 0) }, pdu.DataOutOfRange},
		"data beyond a buffer":  {func(r *rig, f inFlight) { r.give(f.read, 0, data, 0) }, pdu.DataOutOfRange},
		"SUCCESS without LAST":  {func(r *rig, f inFlight) { r.give(f.read, 0, data[:1024], pdu.FlagSuccess) }, pdu.InvalidHeaderField},
		"SUCCESS too early":     {func(r *rig, f inFlight) { r.give(f.read, 0, data[:512], lastAndSuccess) }, pdu.SequenceError},
		"read without its data": {func(r *rig, f inFlight) { r.respond(f.read, 0) }, pdu.SequenceError},
		"data twice": {func(r *rig, f inFlight) {
			r.give(f.read, 0, data[:512], 0)
			r.give(f.read, 0, data[:512], lastAndSuccess)
		}, pdu.DataOutOfRange},
		"write without its data": {func(r *rig, f inFlight) {
			r.ask(f.write, 0, 0, 8192)
			r.respond(f.write, 0)
		}, pdu.SequenceError},
		"flood of R2Ts": {func(r *rig, f inFlight) {
			for i := range maxR2Ts + 1 {
				r.ask(f.write, 0, i, 1)
			}
		}, pdu.LimitExceeded},
		"second ICResp": {func(r *rig, _ inFlight) {
			wire := make([]byte, pdu.ICBytes)
			pdu.ICResp{}.Put(wire)
			r.socket.toHost.Write(wire)
		}, pdu.SequenceError},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, shape{inCapsuleBytes: 512})
			f := r.startEachKind()
			c.send(r, f)
			if term := r.expect(pdu.TypeH2CTerm); term.term.Status != c.want || len(term.data) == 0 {
				t.Errorf("terminated with %v, quoting %d bytes; want %v", r.failure, len(term.data), c.want)
			}
			r.expectSilence()
			for _, x := range f.all {
				r.wantResult(x, Unknown, nvme.HostPathError)
			}
		})
	}
}

func TestTerminationFollowsThePDUInProgress(t *testing.T) {
	r := newRig(t, shape{inCapsuleBytes: 512})
	r.socket.room = 100
	r.submit(nvme.OpWrite, make([]byte, 512))
	behind := r.submit(nvme.OpFlush, nil)
	r.settle()
	r.socket.room = unlimited
	r.respond(0xffff, nvme.Success)
	r.expect(pdu.TypeCommand)
	r.expect(pdu.TypeH2CTerm)
	r.wantResult(behind, NotSent, nvme.HostPathError)
}

func TestSuccessBeforeTheDataIsSent(t *testing.T) {
	r := newRig(t, shape{inCapsuleBytes: 512})
	r.socket.room = 100
	x := r.submit(nvme.OpWrite, make([]byte, 512))
	r.settle()
	r.respond(x.slot.cid, nvme.Success)
	r.wantResult(x, Unknown, nvme.HostPathError)
}

func TestTargetTerminates(t *testing.T) {
	r := newRig(t, shape{})
	x, _ := r.start(nvme.OpFlush, nil)
	wire := make([]byte, pdu.MaxTermBytes)
	r.socket.toHost.Write(wire[:r.toHost.PutTerm(wire, &pdu.Error{Status: pdu.HeaderDigestError}, nil)])
	r.wantResult(x, Unknown, nvme.HostPathError)
	r.expectSilence()
	if violation, ok := errors.AsType[*pdu.Error](r.failure); !ok || violation.Status != pdu.HeaderDigestError {
		t.Errorf("the failure is %v", r.failure)
	}
}

// FuzzReceive lets the target send anything. Every command must end once, and the pool must be whole.
func FuzzReceive(f *testing.F) {
	fuzzed := shape{noHeaderDigest: true, inCapsuleBytes: 512, blockBytes: 512}
	seed := newRig(f, fuzzed)
	ids := seed.startEachKind()
	seed.give(ids.read, 0, make([]byte, 700), 0)
	seed.ask(ids.write, 1, 0, 1000)
	seed.respond(ids.small, nvme.Success)
	seed.give(ids.read, 700, make([]byte, 324), lastAndSuccess)
	seed.ask(ids.write, 2, 1000, 7192)
	seed.respond(ids.write, nvme.WriteFault)
	f.Add(seed.socket.toHost.Bytes(), uint8(27), false)
	f.Add(seed.socket.toHost.Bytes(), uint8(255), true)
	f.Fuzz(func(t *testing.T, stream []byte, readLimit uint8, slow bool) {
		s := fuzzed
		s.slow = slow
		r := newRig(t, s)
		commands := r.startEachKind()
		r.socket.readLimit = int(readLimit) + 1
		r.socket.toHost.Write(stream)
		r.settle()
		for _, ok := r.take(); ok; { // Whatever the host said is well formed.
			_, ok = r.take()
		}
		r.now, r.socket.silent = r.now+testTimeout, testTimeout
		r.settle()
		for _, x := range commands.all {
			if len(x.results) != 1 {
				t.Fatalf("results: %+v", x.results)
			}
		}
	})
}

// recording is a connection that plays back a target's side.
type recording struct {
	net.Conn
	stream *bytes.Reader
}

func (r recording) Read(p []byte) (int, error) { return r.stream.Read(p) }
func (recording) Write(p []byte) (int, error)  { return len(p), nil }
func (recording) Close() error                 { return nil }

// FuzzAdminQueue lets the target say anything from its ICResp on. Data must come from the stream, and all of it.
func FuzzAdminQueue(f *testing.F) {
	greeting := make([]byte, pdu.ICBytes)
	pdu.ICResp{MaxH2CData: 4096}.Put(greeting)
	seed := newRig(f, shape{noHeaderDigest: true, noDataDigest: true})
	seed.give(1, 0, []byte("abc"), 0)
	seed.give(1, 3, []byte("defgh"), pdu.FlagLast)
	seed.respond(1, nvme.Success)
	f.Add(append(greeting, seed.socket.toHost.Bytes()...))
	f.Fuzz(func(t *testing.T, stream []byte) {
		l := newBlockingConn(recording{stream: bytes.NewReader(stream)}, time.Minute)
		if l.initialize(&Options{HeaderDigest: DigestPreferred, DataDigest: DigestPreferred}) != nil {
			return
		}
		data := make([]byte, 8)
		_, err := l.do("test", nvme.Command{Opcode: vendorOpcode}, data)
		for _, b := range data {
			if err == nil && bytes.IndexByte(stream[pdu.ICBytes:], b) < 0 || err != nil && b != 0 {
				t.Fatalf("got %x with error %v", data, err)
			}
		}
	})
}
