package tcp

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// oddTarget is strict about what it receives, and does whatever is legal in return.
type oddTarget struct {
	*rig
	random   *rand.Rand
	stored   map[uint64][]byte // by LBA; each command has its own
	commands []*oddCommand
}

type oddCommand struct {
	nvme.Command
	data  []byte
	size  int
	given int
	r2ts  []pdu.Transfer
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (o *oddTarget) receive() {
	for p, ok := o.take(); ok; p, ok = o.take() {
		cid := p.transfer.CID
		if p.Type == pdu.TypeCommand {
			cid = p.command.CID
		}
		at := slices.IndexFunc(o.commands, func(c *oddCommand) bool { return c.CID == cid })
		switch {
		case p.Type == pdu.TypeCommand && at < 0 && len(o.commands) < o.depth && len(p.data) <= o.inCapsuleBytes:
			c := &oddCommand{Command: p.command, data: bytes.Clone(p.data), size: int(p.command.SGL().Length), given: len(p.data)}
			o.commands = append(o.commands, c)
		case p.Type == pdu.TypeH2CData && at >= 0 && len(o.commands[at].r2ts) > 0:
			o.receiveData(o.commands[at], p)
		default:
			o.t.Fatalf("unexpected %v for %#x; the queue's failure: %v", p.Type, cid, o.failure)
		}
	}
}

func (o *oddTarget) receiveData(c *oddCommand, p received) {
	r2t, got := &c.r2ts[0], p.transfer
	last := p.Flags&pdu.FlagLast != 0
	if got.Tag != r2t.Tag || got.Offset != r2t.Offset || got.Length > r2t.Length || len(p.data) > o.maxH2CBytes || last != (got.Length == r2t.Length) {
		o.t.Fatalf("%+v (last: %v) does not answer %+v", got, last, *r2t)
	}
	c.data = append(c.data, p.data...)
	r2t.Offset, r2t.Length = r2t.Offset+got.Length, r2t.Length-got.Length
	if last {
		c.r2ts = c.r2ts[1:]
	}
}

// act takes one command one step further.
func (o *oddTarget) act() {
	if len(o.commands) == 0 {
		return
	}
	at := o.random.IntN(len(o.commands))
	c := o.commands[at]
	left := c.size - c.given
	n := min(left, pick(o.random, left, left, 4096, 512*(1+o.random.IntN(64)), 1+o.random.IntN(9000), 1))
	switch {
	case c.Opcode == nvme.OpRead && left > 0:
		var flags pdu.Flags
		if n == left {
			flags = pick(o.random, pdu.FlagLast, lastAndSuccess)
		}
		o.give(c.CID, c.given, o.stored[c.LBA()][c.given:][:n], flags)
		if c.given += n; flags != lastAndSuccess {
			return
		}
	case c.Opcode == nvme.OpWrite && len(c.data) < c.size:
		if left > 0 && len(c.r2ts) < 3 {
			tag := uint16(o.random.Uint32())
			o.ask(c.CID, tag, c.given, n)
			c.r2ts = append(c.r2ts, pdu.Transfer{Tag: tag, Offset: uint32(c.given), Length: uint32(n)})
			c.given += n
		}
		return
	case c.Opcode == nvme.OpWrite:
		o.stored[c.LBA()] = c.data
		fallthrough
	default:
		o.respond(c.CID, nvme.Success)
	}
	o.commands = slices.Delete(o.commands, at, at+1)
}

// job is a command, and what it should do.
type job struct {
	*transfer
	plain     []byte
	host      []byte
	abandoned bool
	withdrawn bool
}

func (j *job) over() bool { return j.withdrawn || len(j.results) > 0 }

func randomShape(random *rand.Rand) shape {
	return shape{
		noHeaderDigest: random.IntN(3) == 0,
		noDataDigest:   random.IntN(3) == 0,
		cpda:           uint8(random.IntN(32)),
		depth:          pick(random, 1, 2, 7, 31),
		inCapsuleBytes: pick(random, 0, 16, 4096, 8192, maxTransferBytes),
		maxH2CBytes:    pick(random, 4096, 12288, maxTransferBytes),
		blockBytes:     pick(random, 0, 512, 4096),
		poolBytes:      pick(random, 1, 2, 4, 64) * bufferBytes,
		slow:           random.IntN(2) == 0,
		wrap:           pick(random, nil, nil, withRecordLayer),
	}
}

func (o *oddTarget) submitJob(lba uint64) *job {
	size := min(pick(o.random, 1, 1, 2, 3, 16, 1+o.random.IntN(32), 256)*cmp.Or(o.blockBytes, 512), maxTransferBytes)
	j := &job{plain: randomBytes(lba, size), host: make([]byte, size)}
	opcode := pick(o.random, nvme.OpRead, nvme.OpWrite)
	if opcode == nvme.OpWrite {
		copy(j.host, j.plain)
	} else {
		o.stored[lba] = encrypted(j.plain, lba, o.blockBytes)
	}
	j.transfer = o.transfer(opcode, lba, j.host)
	j.TakeFirst = o.random.IntN(4) == 0
	o.queue.Submit(&j.Command)
	return j
}

func (o *oddTarget) abandonJob(j *job) {
	if !j.over() && !j.abandoned && (j.NVMe.Opcode == nvme.OpRead || o.queue.pool.HasSpare(j.Size)) {
		j.abandoned, j.withdrawn = true, o.queue.Abandon(&j.Command)
		j.sequence = accel.Sequence{}
		clear(j.host)
	}
}

func (o *oddTarget) check(j *job) {
	stored, written := o.stored[j.NVMe.LBA()]
	writing := j.NVMe.Opcode == nvme.OpWrite
	switch {
	case j.withdrawn:
		if len(j.results) > 0 || writing && written {
			o.t.Fatalf("a withdrawn command was run: %+v", j.results)
		}
	case !writing && o.poolBytes <= 2*bufferBytes && len(j.results) == 1 && j.results[0].Outcome == BadDigest:
		return // The pool had no room for one more split block, so the caller would read again.
	case len(j.results) != 1 || j.results[0].Outcome != Answered || j.results[0].Status != nvme.Success && (writing || !j.abandoned):
		o.t.Fatalf("results: %+v; the queue's failure: %v", j.results, o.failure)
	case writing:
		wantBytes(o.t, "what the target stores", stored, encrypted(j.plain, j.NVMe.LBA(), o.blockBytes))
	}
	if j.abandoned {
		clear(j.plain)
	}
	wantBytes(o.t, "host memory", j.host, j.plain)
}

// step lets one party make a little progress.
func (o *oddTarget) step() {
	switch o.random.IntN(4) {
	case 0:
		o.socket.readLimit = pick(o.random, 1, 30, 1500, 70000, unlimited, unlimited)
		o.turn()
	case 1:
		o.socket.room = o.socket.toTarget.Len() + pick(o.random, 0, 1, 50, 5000, 100000, unlimited)
		o.receive()
	case 2:
		for range pick(o.random, 1, 1, 40) {
			o.act()
		}
	case 3:
		for n := pick(o.random, 1, 20); n > 0 && o.slow && len(o.driver.waiting) > 0; n-- {
			o.driver.run(o.random.IntN(len(o.driver.waiting)))
		}
	}
}

func TestAnyLegalTarget(t *testing.T) {
	const jobsPerSeed = 40
	seeds := uint64(250)
	if testing.Short() {
		seeds = 20
	}
	for seed := range seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			o := &oddTarget{rig: newRig(t, randomShape(random)), random: random, stored: map[uint64][]byte{}}
			if o.slow {
				o.driver.paused = true
			}
			var jobs []*job
			for steps := 0; len(jobs) < jobsPerSeed || o.queue.Outstanding() > 0; steps++ {
				if steps > 1<<20 {
					t.Fatalf("stuck with %d commands outstanding", o.queue.Outstanding())
				}
				if len(jobs) < jobsPerSeed && random.IntN(4) == 0 {
					jobs = append(jobs, o.submitJob(uint64(len(jobs)+1)<<8))
				}
				if len(jobs) > 0 && random.IntN(60) == 0 {
					o.abandonJob(pick(random, jobs...))
				}
				o.step()
			}
			for _, j := range jobs {
				o.check(j)
			}
			o.settle()
			o.wantIdlePool()
			if free := len(o.queue.freeSlots); free != o.depth {
				t.Errorf("%d of %d slots are free", free, o.depth)
			}
		})
	}
}
