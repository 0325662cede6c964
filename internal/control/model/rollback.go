package model

import (
	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/control/store"
)

// rollback is how to undo the steps that a change has taken so far. Its run is
// deferred, so that a panic leaves as little behind as an error does.
type rollback []func()

func (r *rollback) add(undo func()) { *r = append(*r, undo) }

// keep is called once the change is complete.
func (r *rollback) keep() { *r = nil }

func (r *rollback) run() {
	for _, undo := range *r {
		defer undo() // last first, and even if another panics
	}
}

// commitThen stores do and calls apply. If that fails or panics, it stores undo.
func (m *Model) commitThen(do, undo []store.Change, apply func() error) error {
	if err := m.commit(do...); err != nil {
		return err
	}
	steps := rollback{func() {
		if err := m.commit(undo...); err != nil {
			m.log.Error("a change that failed stays stored", zap.Error(err))
		}
	}}
	defer steps.run()
	err := apply()
	if err == nil {
		steps.keep()
	}
	return err
}
