// Package logqueue stands between those who log and an output that may stall,
// such as a pipe that nobody reads, or a file on a failing disk.
package logqueue

import (
	"bytes"
	"io"
	"sync/atomic"
	"time"
)

const (
	maxLines = 4096
	maxBytes = 1 << 20
)

// Queue is a writer that never waits. Each Write is one line, which is written whole or dropped.
type Queue struct {
	entries chan entry
	bytes   atomic.Int64
	dropped atomic.Uint64
	report  atomic.Pointer[func(lines uint64)]
}

// entry is a line, or a request to be told once those before it are written.
type entry struct {
	line    []byte
	reached chan struct{}
}

// New starts the goroutine that writes to output, for as long as the process runs.
func New(output io.Writer) *Queue {
	q := &Queue{entries: make(chan entry, maxLines)}
	go q.drain(output)
	return q
}

// Write queues a copy of line, or counts it as dropped.
func (q *Queue) Write(line []byte) (int, error) {
	if q.bytes.Add(int64(len(line))) <= maxBytes {
		select {
		case q.entries <- entry{line: bytes.Clone(line)}:
			return len(line), nil
		default:
		}
	}
	q.bytes.Add(-int64(len(line)))
	q.dropped.Add(1)
	return len(line), nil
}

// Dropped counts the lines that found the queue full, or that the output refused.
func (q *Queue) Dropped() uint64 { return q.dropped.Load() }

// OnLoss has report called with the number of lines lost, once the output has caught up. It may write to q.
func (q *Queue) OnLoss(report func(lines uint64)) { q.report.Store(&report) }

func (q *Queue) drain(output io.Writer) {
	var reported uint64
	var err error // of the latest write
	for e := range q.entries {
		if e.reached != nil {
			close(e.reached)
		} else if _, err = output.Write(e.line); err != nil {
			q.dropped.Add(1)
		}
		q.bytes.Add(-int64(len(e.line)))
		if dropped, report := q.Dropped(), q.report.Load(); err == nil && dropped > reported && report != nil && len(q.entries) == 0 {
			(*report)(dropped - reported)
			reported = dropped
		}
	}
}

// Flush waits until what is queued has been written, but no longer than limit.
func (q *Queue) Flush(limit time.Duration) {
	reached, overdue := make(chan struct{}), time.After(limit)
	select {
	case q.entries <- entry{reached: reached}:
	case <-overdue:
		return
	}
	select {
	case <-reached:
	case <-overdue:
	}
}
