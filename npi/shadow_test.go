package npi

import (
	"bytes"
	"testing"

	"github.com/npid-project/npid/nvme"
)

// resetKeepingShadow resets the controller, and returns a new queue and the pages that were its shadow doorbells.
func resetKeepingShadow(r *rig) (sq *hostSQ, address uint64, pages []byte) {
	r.enable()
	r.useShadow()
	r.createPair(2, 8).run(flush)
	r.enable()
	address, pages = r.alloc(2 * page) // the same ones, zeroed
	return r.createPair(2, 8), address, pages
}

func TestHostThatKeepsItsShadowDoorbellsOverAReset(t *testing.T) {
	for _, name := range []string{"trapped", "polled page"} {
		for _, restart := range []bool{false, true} {
			r := doorbellKinds[name](t)
			sq, address, pages := resetKeepingShadow(r)
			r.shadow = pages
			for range 10 {
				sq.submit(flush)
				cid := sq.submit(flush)
				if restart {
					r.restart()
				}
				r.settle()
				equal(t, "the number of completions", sq.cq.collect(), 2)
				sq.cq.expect(cid, nvme.Success)
				equal(t, "whether an interrupt is pending", r.f.Pending(2), false)
			}
			r.mustAdmin(nvme.Command{Opcode: nvme.AdminDoorbellBufferConfig, PRP1: address, PRP2: address + page})
			equal(t, "the status once they are configured", sq.status(flush), nvme.Success)
		}
	}
}

func TestFormerShadowDoorbellsAreLeftAloneIfTheHostDoesNotUseThem(t *testing.T) {
	r := newRig(t)
	sq, _, pages := resetKeepingShadow(r)
	for range 10 {
		equal(t, "the status", sq.status(flush), nvme.Success)
		r.settle()
	}
	equal(t, "whether the pages are untouched", bytes.Equal(pages, make([]byte, len(pages))), true)
}
