package workload

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
)

const (
	// DefaultVerifyBytes is short, so that blocks are overwritten often.
	DefaultVerifyBytes = 16 << 20
	maxVerifyBlocks    = 1 << 26 // The model takes 16 bytes for each.
)

// VerifyOptions shapes a load that checks its data. The zero value runs on two
// queues of 16, in the first namespace, until it is cancelled.
type VerifyOptions struct {
	NSID       uint32
	Range      Range // Length 0 means up to DefaultVerifyBytes
	Seed       uint64
	Queues     int
	Depth      int // of each queue
	MaxIOBytes int // default: the controller's limit
	// Run ends after Commands commands or after Duration, if they are not zero.
	Commands uint64
	Duration time.Duration
	// Aligned starts every buffer on a page. Otherwise half of them start at some other dword.
	Aligned bool
	// TolerateFailures counts a failed command instead of stopping. Wrong data is never tolerated.
	TolerateFailures bool
}

// VerifyStats counts what a Verifier has done.
type VerifyStats struct {
	Reads         uint64        `json:"reads"`
	Writes        uint64        `json:"writes"`
	Flushes       uint64        `json:"flushes"`
	Failures      uint64        `json:"failures"`
	BytesRead     uint64        `json:"bytes_read"`
	BytesWritten  uint64        `json:"bytes_written"`
	BlocksChecked uint64        `json:"blocks_checked"`
	MaxLatency    time.Duration `json:"max_latency_ns"` // after a restart, the pause that the host saw
}

// Commands is the number of commands that have completed.
func (s VerifyStats) Commands() uint64 { return s.Reads + s.Writes + s.Flushes + s.Failures }

// Verifier writes blocks that describe themselves, and remembers which writes
// were acknowledged. It outlives controllers: what one run wrote can be checked
// through another, after a reset or a restart. Only Stats may overlap other calls.
type Verifier struct {
	options  VerifyOptions
	ns       *host.Namespace
	firstLBA uint64
	runs     uint64

	mu      sync.Mutex
	model   model
	stats   VerifyStats
	started uint64 // commands in this run
	cursor  int    // the next block of a check
}

// NewVerifier returns a verifier that has written nothing yet.
func NewVerifier(options VerifyOptions) *Verifier {
	options.Queues, options.Depth = cmp.Or(options.Queues, 2), cmp.Or(options.Depth, 16)
	return &Verifier{options: options}
}

// Verify is Run and then Check. It destroys the data in the range.
func Verify(ctx context.Context, c *host.Controller, options VerifyOptions) (VerifyStats, error) {
	v := NewVerifier(options)
	err := v.Run(ctx, c)
	if err == nil {
		err = v.Check(context.WithoutCancel(ctx), c)
	}
	return v.Stats(), err
}

// Stats returns the counts so far. Any goroutine may call it.
func (v *Verifier) Stats() VerifyStats {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.stats
}

// Run mixes writes, reads and flushes of random sizes, and checks each block that it reads.
func (v *Verifier) Run(ctx context.Context, c *host.Controller) error {
	return v.run(ctx, c, v.options.Duration, (*verifyWorker).pickRandom)
}

// Check reads back every block that has been written. It fails if it is cancelled.
func (v *Verifier) Check(ctx context.Context, c *host.Controller) error {
	if err := v.run(ctx, c, 0, (*verifyWorker).pickWritten); err != nil {
		return err
	}
	return ctx.Err()
}

func (v *Verifier) run(ctx context.Context, c *host.Controller, duration time.Duration, pick func(*verifyWorker) (operation, bool)) error {
	if err := v.bind(context.WithoutCancel(ctx), c); err != nil {
		return err
	}
	ioBytes := cmp.Or(v.options.MaxIOBytes, c.MaxTransferBytes())
	if err := checkIOBytes(c, v.ns, ioBytes); err != nil {
		return err
	}
	v.runs++
	v.started, v.cursor = 0, 0
	v.model.setBusy(false)
	l := load{queues: v.options.Queues, depth: v.options.Depth, duration: duration}
	l.slotBytes = ioBytes&^(nvme.PageBytes-1) + 2*nvme.PageBytes
	l.newWorker = func(queue int, memory host.Buffer) worker {
		return &verifyWorker{
			Verifier: v, pick: pick, memory: memory, slotBytes: l.slotBytes,
			maxBlocks: min(ioBytes/v.ns.BlockBytes, len(v.model)),
			random:    rand.New(rand.NewPCG(v.options.Seed, v.runs<<16+uint64(queue))),
			slots:     make([]operation, l.depth), scratch: make([]byte, v.ns.BlockBytes),
		}
	}
	_, err := l.run(ctx, c)
	return err
}

// bind finds the namespace, and on first use sizes the model.
func (v *Verifier) bind(ctx context.Context, c *host.Controller) error {
	ns, err := c.Namespace(ctx, v.options.NSID)
	if err != nil {
		return err
	}
	if v.ns != nil {
		if ns.BlockBytes != v.ns.BlockBytes {
			return fmt.Errorf("the block size has changed from %d to %d", v.ns.BlockBytes, ns.BlockBytes)
		}
		v.ns = ns
		return nil
	}
	r := v.options.Range
	r.Length = cmp.Or(r.Length, min(DefaultVerifyBytes, ns.Bytes()-r.Offset))
	first, blocks, err := r.blocks(ns)
	if err != nil {
		return err
	}
	if blocks > maxVerifyBlocks {
		return fmt.Errorf("one run can verify %d blocks, not %d", maxVerifyBlocks, blocks)
	}
	v.ns, v.firstLBA, v.model = ns, first, make(model, blocks)
	return nil
}
