//go:build !race

package vhost

import (
	"testing"

	"github.com/npid-project/npid/internal/invariants"
)

func TestAnIOAllocatesNothing(t *testing.T) {
	r := newRig(t)
	r.succeed(typeWrite, 0, readable(dataAt, 4096))
	if allocations := testing.AllocsPerRun(200, func() {
		r.ring.Offer(0)
		r.ring.Kick()
		for _, _, ok := r.ring.Pop(); !ok; _, _, ok = r.ring.Pop() {
			r.ring.Await(patience)
		}
	}); allocations != 0 && !invariants.Enabled {
		t.Errorf("%v allocations for each write", allocations)
	}
}
