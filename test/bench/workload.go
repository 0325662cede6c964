package main

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// sampleInterval is how many reads there are to one that is compared in full. The others have their first stamp checked.
const sampleInterval = 64

// shape is a kind of I/O.
type shape struct {
	ioBytes      int
	depth        int // of each guest, over all its queues
	writePercent int
	sequential   bool
	delay        time.Duration // before the target answers
	interval     time.Duration // between commands, for one guest at depth 1
	content      content
}

// memoryBytes is the least that a guest needs: for each slot, a buffer for reads and one for writes.
func (s shape) memoryBytes() int { return 2 * s.depth * s.ioBytes }

type slot struct {
	request
	started time.Duration
	lba     uint64
	uses    int
	data    []byte
}

// workload decides a run's commands and keeps its score, for guests and for the floor alike.
type workload struct {
	shape
	layout   layout
	memories [][]byte // by guest
	buffers  int      // how many each slot takes turns with, in each direction
	slots    []slot
	random   rand.PCG
	next     uint64
	written  [volumeBlocks]bool
	unscored bool // It only makes work: nothing is checked or recorded.

	from, until time.Duration // what is measured
	outstanding int
	completed   int
	measured    int
	latencies   []time.Duration
	err         error
}

func newWorkload(s shape, tweaks layout, latencies []time.Duration, memories ...[]byte) *workload {
	for _, memory := range memories {
		for at := len(memory) / 2; s.writePercent > 0 && at < len(memory); at += blockBytes {
			copy(memory[at:], s.content.block(at/blockBytes))
		}
	}
	tweaks.content = s.content
	return &workload{
		shape: s, layout: tweaks, memories: memories, buffers: len(memories[0]) / s.memoryBytes(),
		slots: make([]slot, s.depth*len(memories)), latencies: latencies,
	}
}

func (w *workload) begin(now, duration time.Duration) {
	w.from = now + duration/warmUpShare
	w.until = w.from + duration
	w.completed, w.measured, w.latencies = 0, 0, w.latencies[:0]
}

func (w *workload) usedEveryBuffer() bool {
	return !slices.ContainsFunc(w.slots, func(s slot) bool { return s.uses < w.buffers })
}

// issue chooses the slot's next command.
func (w *workload) issue(index int, now time.Duration) *request {
	dice, blocks := w.random.Uint64(), uint64(w.ioBytes/blockBytes)
	if w.next++; !w.sequential {
		w.next = dice
	}
	s, memory := &w.slots[index], w.memories[index/w.depth]
	s.started, s.lba = now, w.next*blocks%volumeBlocks
	s.request = request{
		write:  int(dice>>32*100>>32) < w.writePercent,
		sector: s.lba << w.layout.sectorShift, sectors: uint32(blocks) << w.layout.sectorShift,
		offset: (s.uses%w.buffers*w.depth + index%w.depth) * w.ioBytes, length: w.ioBytes,
	}
	if s.write {
		s.offset += len(memory) / 2
	}
	s.data = memory[s.offset:][:w.ioBytes]
	if s.write {
		w.written[s.lba] = true
		stamp(s.data, s.lba|writtenBit)
	}
	s.uses++
	w.outstanding++
	return &s.request
}

// complete scores a command, and reports whether the run goes on.
func (w *workload) complete(index int, err error, now time.Duration) bool {
	s := &w.slots[index]
	w.outstanding--
	w.completed++
	if w.unscored {
		return true
	}
	if now >= w.from { // A command that outlasts the run may be its slowest.
		w.latencies = append(w.latencies, now-s.started)
		if now < w.until {
			w.measured++
		}
	}
	switch {
	case w.err != nil:
	case err != nil:
		w.err = fmt.Errorf("I/O at block %d: %w", s.lba, err)
	case s.write:
	case w.completed%sampleInterval == 0 || binary.LittleEndian.Uint64(s.data)&^writtenBit != s.lba:
		w.err = w.layout.checkPlaintext(s.data, s.lba)
	}
	return now < w.until && w.err == nil
}
