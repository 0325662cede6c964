// Package prefetch asks the CPU to bring memory into its cache, and does not wait for it.
//
// A prefetch never faults and changes nothing, so it is safe on memory that a host has taken away.
package prefetch

// Lines prefetches memory that is about to be read or, if write is set, written.
func Lines(memory []byte, write bool) {
	if len(memory) > 0 {
		lines(&memory[0], len(memory), write)
	}
}
