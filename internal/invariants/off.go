//go:build !invariants

package invariants

// Enabled is a constant, so the compiler drops the checks that it guards.
const Enabled = false
