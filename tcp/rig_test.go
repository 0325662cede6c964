package tcp

import (
	"bytes"
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp/internal/psktls"
	"github.com/npid-project/npid/tcp/pdu"
)

const (
	unlimited   = 1 << 30
	testTimeout = 10 * time.Second
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func randomBytes(seed uint64, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(data)
	return data
}

var testKey, _ = xts.NewKey(randomBytes(1, 32), randomBytes(2, 32))

// transfer is a command with host memory of its own, as the layers above would build it.
type transfer struct {
	Command
	memory   accel.Region
	sequence accel.Sequence
	results  []Result
}

// newTransfer reads into, or writes from, memory. A blockBytes of zero means no cipher.
func newTransfer(channel *accel.Channel, opcode uint8, lba uint64, memory []byte, blockBytes int) *transfer {
	x := &transfer{memory: accel.Region{Bytes: memory}}
	x.sequence.Begin(channel, len(memory))
	x.sequence.AppendCopy(&x.memory)
	if blockBytes > 0 {
		step := xts.Tweak{Low: 1}
		cipher := accel.Cipher{Key: testKey, BlockBytes: blockBytes, UnitBytes: blockBytes, First: xts.Tweak{Low: lba}, Step: step}
		if opcode == nvme.OpWrite {
			x.sequence.AppendEncrypt(&cipher)
		} else {
			x.sequence.AppendDecrypt(&cipher)
		}
	}
	x.NVMe = nvme.Command{Opcode: opcode, NSID: 1}
	x.NVMe.SetRange(lba, uint32(len(memory)/cmp.Or(blockBytes, 512)))
	x.Data, x.Size = &x.sequence, len(memory)
	x.Done = func(r Result) { x.results = append(x.results, r) }
	return x
}

// encrypted is what the target should store for plain.
func encrypted(plain []byte, lba uint64, blockBytes int) []byte {
	stored := bytes.Clone(plain)
	if blockBytes > 0 {
		testKey.Encrypt(stored, plain, blockBytes, xts.Tweak{Low: lba}, xts.Tweak{Low: 1})
	}
	return stored
}

// memorySocket is a Socket whose other end the test holds.
type memorySocket struct {
	toHost, toTarget bytes.Buffer
	room             int // how much toTarget may hold
	readLimit        int
	readErr          error // once toHost is empty
	writeErr         error
	reads, writes    int
	closed           bool
	silent           time.Duration
	want             poller.Ready
	ready            func(poller.Ready)
}

func (s *memorySocket) Watch(_ *poller.Poller, ready func(poller.Ready)) error {
	s.ready, s.want = ready, poller.Readable
	return nil
}

func (s *memorySocket) Want(want poller.Ready) { s.want = want }
func (s *memorySocket) silence() time.Duration { return s.silent }
func (s *memorySocket) Close()                 { s.closed = true }

func (s *memorySocket) Read(buffer []byte) (int, error) {
	if s.reads++; s.toHost.Len() == 0 {
		return 0, cmp.Or(s.readErr, error(unix.EAGAIN))
	}
	return s.toHost.Read(buffer[:min(len(buffer), s.readLimit)])
}

func (s *memorySocket) Writev(buffers [][]byte) (taken int, err error) {
	if s.closed {
		panic("write to a closed socket")
	}
	if s.writes++; s.writeErr != nil {
		return 0, s.writeErr
	}
	for _, buffer := range buffers {
		n, _ := s.toTarget.Write(buffer[:min(len(buffer), max(s.room-s.toTarget.Len(), 0))])
		taken += n
	}
	if taken == 0 {
		return 0, unix.EAGAIN
	}
	return taken, nil
}

// poll does what epoll would.
func (s *memorySocket) poll() bool {
	var events poller.Ready
	if s.toHost.Len() > 0 || s.readErr != nil {
		events |= poller.Readable
	}
	if s.toTarget.Len() < s.room {
		events |= poller.Writable
	}
	if events &= s.want; events == 0 || s.closed {
		return false
	}
	s.ready(events)
	return true
}

// slowDriver is an engine that runs and completes sequences only when the test lets it.
type slowDriver struct {
	inline  *accel.Channel
	waiting []*accel.Sequence
	ran     []func()
	steps   [][]accel.Op
	paused  bool
}

func (d *slowDriver) Name() string { return "slow" }
func (d *slowDriver) Close()       {}

func (d *slowDriver) Open(func()) (_ accel.Context, err error) {
	d.inline, err = accel.NewChannel(accel.Inline(), accel.MaxBufferBytes, nil)
	return d, err
}

func (d *slowDriver) Submit(s *accel.Sequence) {
	d.waiting = append(d.waiting, s)
	d.steps = append(d.steps, slices.Clone(s.Steps()))
}

func (d *slowDriver) Poll() int {
	if !d.paused {
		d.Drain()
	}
	ran := d.ran
	d.ran = nil
	for _, complete := range ran {
		complete()
	}
	return len(ran)
}

func (d *slowDriver) Drain() {
	for len(d.waiting) > 0 {
		d.run(0)
	}
}

// run executes a twin of one waiting sequence.
func (d *slowDriver) run(index int) {
	s := d.waiting[index]
	d.waiting = slices.Delete(d.waiting, index, index+1)
	var whole, twin accel.Sequence
	region, offset := s.Region()
	whole.Begin(d.inline, offset+s.Size())
	whole.AppendCopy(region)
	twin.BeginSlice(&whole, offset, s.Size())
	if slices.Contains(s.Steps(), accel.OpEncrypt) {
		twin.AppendEncrypt(s.Cipher())
	} else if slices.Contains(s.Steps(), accel.OpDecrypt) {
		twin.AppendDecrypt(s.Cipher())
	}
	if want, checked := s.WantCRC32C(); checked {
		twin.AppendCheckCRC32C(want)
	} else {
		twin.AppendCRC32C()
	}
	if s.Reversed() {
		twin.Reverse()
	}
	twin.Bind(s.Buffer())
	twin.Finish(func(err error) { d.ran = append(d.ran, func() { s.Complete(twin.CRC32C(), err) }) })
}

// shape is what a target and a host agreed, and how the host is set up.
type shape struct {
	noHeaderDigest, noDataDigest bool
	cpda                         uint8
	depth                        int
	inCapsuleBytes               int
	maxH2CBytes                  int
	blockBytes                   int
	poolBytes                    int
	slow                         bool
	wrap                         func(Socket) Socket
}

// rig is a queue whose poller, clock, driver and target are all in the test's hands.
type rig struct {
	shape
	t       testing.TB
	poller  *poller.Poller
	now     time.Duration
	driver  *slowDriver
	socket  *memorySocket
	queue   *Queue
	failure error

	fromHost, toHost pdu.Framing
}

func newRig(t testing.TB, s shape) *rig {
	t.Helper()
	s.depth, s.maxH2CBytes = cmp.Or(s.depth, 8), cmp.Or(s.maxH2CBytes, maxTransferBytes)
	r := &rig{shape: s, t: t, socket: &memorySocket{room: unlimited, readLimit: unlimited}}
	config := poller.Config{PoolBytes: s.poolBytes, Clock: func() time.Duration { return r.now }}
	if s.slow {
		r.driver = new(slowDriver)
		config.Driver = r.driver
	}
	var err error
	r.poller, err = poller.New(config)
	must(t, err)
	r.fromHost, r.toHost = pdu.Framings(pdu.ICReq{}, pdu.ICResp{CPDA: s.cpda, HeaderDigest: !s.noHeaderDigest, DataDigest: !s.noDataDigest})
	var socket Socket = r.socket
	if s.wrap != nil {
		socket = s.wrap(socket)
	}
	r.queue = newQueue(queueConfig{
		poller: r.poller, socket: socket, tx: r.fromHost, rx: r.toHost, timeout: testTimeout,
		depth: s.depth, inCapsuleBytes: s.inCapsuleBytes, maxH2CBytes: s.maxH2CBytes, ended: func(error) {},
	})
	r.queue.start()
	r.queue.OnFailure(func(err error) { r.failure = err })
	t.Cleanup(func() {
		r.queue.Close()
		r.poller.Close()
		r.wantIdlePool()
	})
	return r
}

func (r *rig) wantIdlePool() {
	r.t.Helper()
	if used := r.poller.Accel().Pool().Stats().UsedBytes; used != 0 && (used != psktls.StreamBytes || r.socket.closed) {
		r.t.Errorf("%d bytes of the pool are still in use", used)
	}
}

func (r *rig) turn() bool {
	polled := r.socket.poll()
	return r.poller.Turn() || polled
}

// settle runs the host until it has nothing to do.
func (r *rig) settle() {
	r.t.Helper()
	for range 1 << 20 {
		if !r.turn() {
			return
		}
	}
	r.t.Fatal("the poller never comes to rest")
}

func (r *rig) transfer(opcode uint8, lba uint64, memory []byte) *transfer {
	return newTransfer(r.poller.Accel(), opcode, lba, memory, r.blockBytes)
}

func (r *rig) submit(opcode uint8, memory []byte) *transfer {
	x := r.transfer(opcode, testLBA, memory)
	r.queue.Submit(&x.Command)
	return x
}

const testLBA = 7

// start submits a command and returns it with the id that the target sees.
func (r *rig) start(opcode uint8, memory []byte) (*transfer, uint16) {
	r.t.Helper()
	x := r.submit(opcode, memory)
	return x, r.expect(pdu.TypeCommand).command.CID
}

// received is a PDU from the host.
type received struct {
	pdu.Frame
	command  nvme.Command
	transfer pdu.Transfer
	term     *pdu.Error
	data     []byte
}

// take returns the host's next PDU, if all of it has arrived, having checked its form.
func (r *rig) take() (p received, ok bool) {
	wire := r.socket.toTarget.Bytes()
	frame, err := r.fromHost.Parse(wire)
	if errors.Is(err, pdu.ErrShort) || err == nil && frame.Bytes > len(wire) {
		return p, false
	}
	if err != nil {
		r.t.Fatalf("the host sent a malformed PDU: %v", err)
	}
	r.socket.toTarget.Next(frame.Bytes)
	p = received{Frame: frame, transfer: pdu.TransferOf(wire), data: frame.Data(wire)}
	if frame.HasDataDigest() && frame.DataDigest(wire) != pdu.Digest(p.data) {
		r.t.Fatalf("%v has a bad data digest", frame.Type)
	}
	switch frame.Type {
	case pdu.TypeCommand:
		pdu.Command(wire, &p.command)
	case pdu.TypeH2CTerm:
		p.term = pdu.TermOf(wire)
	}
	return p, true
}

func (r *rig) expect(want pdu.Type) received {
	r.t.Helper()
	r.settle()
	p, ok := r.take()
	if !ok || p.Type != want {
		r.t.Fatalf("the host sent %v (whole: %v), want %v; its failure: %v", p.Type, ok, want, r.failure)
	}
	p.data = bytes.Clone(p.data)
	return p
}

func (r *rig) expectSilence() {
	r.t.Helper()
	r.settle()
	if n := r.socket.toTarget.Len(); n > 0 {
		r.t.Fatalf("the host sent %d unexpected bytes", n)
	}
}

// put appends a PDU for the host, and returns it for the test to damage.
func (r *rig) put(dataBytes int, build func(wire []byte) pdu.Frame) []byte {
	out := &r.socket.toHost
	out.Grow(pdu.MaxDataOffset + dataBytes)
	wire := out.AvailableBuffer()[:pdu.MaxDataOffset+dataBytes]
	wire = wire[:build(wire).Bytes]
	out.Write(wire)
	return wire
}

func (r *rig) respond(cid uint16, status nvme.Status) []byte {
	completion := nvme.Completion{CID: cid}
	completion.SetStatus(status)
	return r.put(0, func(wire []byte) pdu.Frame { return r.toHost.PutResponse(wire, &completion) })
}

func (r *rig) ask(cid, tag uint16, offset, length int) []byte {
	t := pdu.Transfer{CID: cid, Tag: tag, Offset: uint32(offset), Length: uint32(length)}
	return r.put(0, func(wire []byte) pdu.Frame { return r.toHost.PutR2T(wire, t) })
}

func (r *rig) give(cid uint16, offset int, data []byte, flags pdu.Flags) []byte {
	return r.put(len(data), func(wire []byte) pdu.Frame {
		frame := r.toHost.PutData(wire, pdu.Transfer{CID: cid, Offset: uint32(offset), Length: uint32(len(data))}, flags)
		copy(frame.Data(wire), data)
		frame.PutDataDigest(wire, pdu.Digest(data))
		return frame
	})
}

const lastAndSuccess = pdu.FlagLast | pdu.FlagSuccess

func (r *rig) wantResult(x *transfer, outcome Outcome, status nvme.Status) {
	r.t.Helper()
	r.settle()
	if len(x.results) != 1 || x.results[0].Outcome != outcome || x.results[0].Status != status {
		r.t.Fatalf("results %+v, want one that is %v with %v; the queue's failure: %v", x.results, outcome, status, r.failure)
	}
}

func (r *rig) wantPending(x *transfer) {
	r.t.Helper()
	r.settle()
	if len(x.results) > 0 {
		r.t.Fatalf("the command is already done: %+v", x.results)
	}
}

// wantHealthy shows that the connection still carries commands.
func (r *rig) wantHealthy() {
	r.t.Helper()
	x, cid := r.start(nvme.OpFlush, nil)
	r.respond(cid, nvme.Success)
	r.wantResult(x, Answered, nvme.Success)
	r.wantIdlePool()
}

func wantBytes(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("%s differs (%d bytes, want %d)", what, len(got), len(want))
	}
}

// bothDrivers runs a test with sequences that complete at once, and later.
func bothDrivers(t *testing.T, s shape, test func(*testing.T, *rig)) {
	t.Helper()
	for _, name := range []string{"inline", "slow"} {
		t.Run(name, func(t *testing.T) {
			s.slow = name == "slow"
			test(t, newRig(t, s))
		})
	}
}
