// Package accel runs the copy, cipher and digest of one I/O as a single sequence.
//
// Each layer of the stack appends its step to a [Sequence], and none runs it.
// The first step copies between a [Region], usually a host's memory, and a
// placeholder; later steps work on placeholders too. So a waiting I/O holds no
// buffer. The lowest layer binds real memory to the last placeholder and
// finishes the sequence, reversing it first if it is a read:
//
//	write:  region -> copy -> encrypt -> CRC-32C -> bound buffer
//	read:   region <- copy <- decrypt <- CRC-32C <- bound buffer
//
// A [Driver] sees the whole chain, so it can drop the copy and digest the data
// while it is in the cache. A channel can change its driver under load.
//
// A [Channel], its [Pool] and its sequences belong to one goroutine. Between
// Finish and its callback the sequence, the region and the bound buffer belong
// to the driver.
package accel
