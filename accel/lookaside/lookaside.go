// Package lookaside is the accel driver that runs sequences on cores other than the pollers'.
//
// It drives a software engine as it would hardware: each channel has a ring of
// descriptors, and a sequence goes in as one chain with one doorbell. The ring
// is modelled on SNIA's SDXI, and does not conform to it.
//
// An [Engine] serves any number of channels. Its workers call the methods of an
// [accel.Space], and never touch a sequence.
package lookaside

import (
	"cmp"
	"fmt"

	"go.uber.org/zap"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/lookaside/internal/engine"
)

// Config sets up an Engine. The zero value is usable.
type Config struct {
	Workers int         // default: one for each of CPUs, or else one
	CPUs    []int       // if any, the workers are pinned to these in turn
	Log     *zap.Logger // receives the chains that fail
}

// Engine is an accel.Driver with workers, which sleep when they are idle.
type Engine struct{ engine *engine.Engine }

// New starts an engine. Each worker needs a GOMAXPROCS slot that no poller is spinning in.
func New(config Config) (*Engine, error) {
	if config.Workers < 0 {
		return nil, fmt.Errorf("cannot start %d lookaside workers", config.Workers)
	}
	e, err := engine.New(cmp.Or(config.Workers, len(config.CPUs), 1), config.CPUs, cmp.Or(config.Log, zap.NewNop()))
	if err != nil {
		return nil, err
	}
	return &Engine{e}, nil
}

// Unthreaded returns an engine with no workers, whose chains run in a channel's
// next Poll. It suits simulations, which must repeat exactly.
func Unthreaded() *Engine {
	e, _ := engine.New(0, nil, zap.NewNop()) // Only starting a worker can fail.
	return &Engine{e}
}

// Name implements accel.Driver.
func (*Engine) Name() string { return "lookaside" }

// Compresses implements accel.CompressingDriver.
func (*Engine) Compresses() bool { return true }

// Open implements accel.Driver.
func (e *Engine) Open(wake func()) (accel.Context, error) {
	return &context{ring: e.engine.NewRing(wake)}, nil
}

// Close ends the workers. A channel that still uses the engine goes on as if it were Unthreaded.
func (e *Engine) Close() { e.engine.Close() }
