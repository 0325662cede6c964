package workload

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
)

// operation is one command. Until it completes, its worker owns those blocks of the model.
type operation struct {
	write, fua bool
	mustWork   bool
	first      int // index in the model
	blocks     int // 0 for a flush
	data       []byte
	started    time.Duration
}

type verifyWorker struct {
	*Verifier
	pick      func(*verifyWorker) (operation, bool) // runs under the lock
	memory    host.Buffer
	slotBytes int
	maxBlocks int
	random    *rand.Rand
	slots     []operation
	scratch   []byte
}

func (w *verifyWorker) pickRandom() (operation, bool) {
	if w.options.Commands > 0 && w.started == w.options.Commands {
		return operation{}, false
	}
	w.started++
	mustWork := !w.options.TolerateFailures
	const flushOneIn, fuaOneIn, attempts = 64, 16, 8
	if w.random.IntN(flushOneIn) > 0 {
		for range attempts {
			// Each power of two is as likely a limit as another, so most commands are short.
			limit := min(1<<w.random.IntN(bits.Len(uint(w.maxBlocks))+1), w.maxBlocks)
			op := operation{write: w.random.IntN(2) == 0, blocks: 1 + w.random.IntN(limit), mustWork: mustWork}
			op.first = w.random.IntN(len(w.model) - op.blocks + 1)
			op.fua = op.write && w.random.IntN(fuaOneIn) == 0
			if w.model[op.first:][:op.blocks].claim() {
				return op, true
			}
		}
	}
	return operation{mustWork: mustWork}, true // A flush also fills in when the range is crowded.
}

func (w *verifyWorker) pickWritten() (operation, bool) {
	for w.cursor < len(w.model) && w.model[w.cursor].oldest == 0 {
		w.cursor++
	}
	op := operation{first: w.cursor, blocks: min(w.maxBlocks, len(w.model)-w.cursor), mustWork: true}
	w.cursor += op.blocks
	return op, op.blocks > 0
}

func (w *verifyWorker) next(slot int, command *nvme.Command, now time.Duration) (host.Buffer, bool) {
	w.mu.Lock()
	op, ok := w.pick(w)
	w.mu.Unlock()
	if !ok {
		return host.Buffer{}, false
	}
	offset := 0
	if !w.options.Aligned && w.random.IntN(2) == 0 {
		offset = 4 * w.random.IntN(nvme.PageBytes/4)
	}
	data := w.memory.Slice(slot*w.slotBytes+offset, op.blocks*w.ns.BlockBytes)
	op.data, op.started = data.Bytes, now
	w.slots[slot] = op
	if op.blocks == 0 {
		*command = nvme.Command{Opcode: nvme.OpFlush, NSID: w.ns.ID}
		return data, true
	}
	*command = w.ns.Command(opcodeOf(op.write), w.lba(op.first), op.blocks)
	if op.fua {
		command.CDW12 |= nvme.ForceUnitAccess
	}
	for i := range op.blocks {
		if op.write {
			blockHeader{w.options.Seed, w.lba(op.first + i), w.model[op.first+i].startWrite()}.fill(w.block(&op, i))
		} else {
			clear(w.block(&op, i)[:headerBytes]) // What is left in the buffer must not pass for the answer.
		}
	}
	return data, true
}

func (w *verifyWorker) lba(index int) uint64 { return w.firstLBA + uint64(index) }

func (w *verifyWorker) block(op *operation, i int) []byte {
	return op.data[i*w.ns.BlockBytes:][:w.ns.BlockBytes]
}

func (w *verifyWorker) done(slot int, status nvme.Status, now time.Duration) error {
	op := &w.slots[slot]
	failure := status.Err()
	var checked uint64
	var err error
	switch {
	case failure == nil:
		checked, err = w.settle(op)
	case op.mustWork && op.blocks == 0:
		err = fmt.Errorf("flush: %w", failure)
	case op.mustWork:
		err = commandError(op.write, w.lba(op.first), op.blocks, failure)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.model[op.first:][:op.blocks].setBusy(false)
	w.stats.BlocksChecked += checked
	w.stats.count(op, failure == nil, now-op.started)
	return err
}

// settle applies a command that succeeded to the model.
func (w *verifyWorker) settle(op *operation) (checked uint64, err error) {
	for i := range op.blocks {
		state, lba := &w.model[op.first+i], w.lba(op.first+i)
		if op.write {
			state.acknowledge()
		} else if state.oldest != 0 {
			version, problem := inspect(w.block(op, i), w.scratch, w.options.Seed, lba)
			if err := state.observe(lba, version, problem); err != nil {
				return checked, err
			}
			checked++
		}
	}
	return checked, nil
}

func (s *VerifyStats) count(op *operation, succeeded bool, latency time.Duration) {
	s.MaxLatency = max(s.MaxLatency, latency)
	switch {
	case !succeeded:
		s.Failures++
	case op.blocks == 0:
		s.Flushes++
	case op.write:
		s.Writes++
		s.BytesWritten += uint64(len(op.data))
	default:
		s.Reads++
		s.BytesRead += uint64(len(op.data))
	}
}
