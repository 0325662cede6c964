package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/npid-project/npid/nvme"
)

// sampleInterval is how many reads there are to one that is compared in full. The others have their first stamp checked.
const sampleInterval = 64

// shape is a kind of I/O.
type shape struct {
	ioBytes      int
	depth        int // over all queues
	writePercent int
	sequential   bool
}

// A slot has a buffer for reads and one for writes.
func (s shape) memoryBytes() int { return 2 * s.depth * s.ioBytes }

type slot struct {
	started time.Duration
	lba     uint64
	write   bool
	data    []byte
}

// workload decides a run's commands and keeps its score, for the host and for the floor alike.
type workload struct {
	shape
	memory  []byte
	slots   []slot
	random  rand.PCG
	next    uint64
	written [volumeBlocks]bool

	from, until time.Duration // what is measured
	outstanding int
	completed   int
	latencies   []time.Duration
	err         error
}

func newWorkload(s shape, memory []byte, latencies []time.Duration) *workload {
	copy(memory[s.memoryBytes()/2:], bytes.Repeat(filler, s.depth*s.ioBytes/blockBytes))
	return &workload{shape: s, memory: memory, slots: make([]slot, s.depth), latencies: latencies[:0]}
}

func (w *workload) begin(now, duration time.Duration) {
	w.from = now + duration/warmUpShare
	w.until = w.from + duration
}

// issue chooses the slot's next command, and returns where in memory its data is.
func (w *workload) issue(index int, now time.Duration, command *nvme.Command) (offset int) {
	dice, blocks := w.random.Uint64(), uint64(w.ioBytes/blockBytes)
	if w.next++; !w.sequential {
		w.next = dice
	}
	s := &w.slots[index]
	s.started, s.lba, s.write = now, w.next*blocks%volumeBlocks, int(dice>>32*100>>32) < w.writePercent
	*command = nvme.Command{Opcode: nvme.OpRead, NSID: 1}
	command.SetRange(s.lba, uint32(blocks))
	offset = index * w.ioBytes
	if s.write {
		offset += w.memoryBytes() / 2
	}
	s.data = w.memory[offset : offset+w.ioBytes]
	if s.write {
		command.Opcode, w.written[s.lba] = nvme.OpWrite, true
		stamp(s.data, s.lba|writtenBit)
	}
	w.outstanding++
	return offset
}

// complete scores a command, and reports whether the run goes on.
func (w *workload) complete(index int, status nvme.Status, now time.Duration) bool {
	s := &w.slots[index]
	w.outstanding--
	w.completed++
	if now >= w.from && now < w.until {
		w.latencies = append(w.latencies, now-s.started)
	}
	switch {
	case w.err != nil:
	case status != nvme.Success:
		w.err = fmt.Errorf("I/O at block %d: %w", s.lba, status.Err())
	case s.write:
	case w.completed%sampleInterval == 0 || binary.LittleEndian.Uint64(s.data)&^writtenBit != s.lba:
		w.err = checkPlaintext(s.data, s.lba)
	}
	return now < w.until && w.err == nil
}
