// Package commit has the stores that make a change to shared state count.
//
// A process can die between any two instructions, and its successor reads what
// it left in shared memory. Each change therefore ends with one store that makes
// it valid. The compiler may reorder plain stores, and on arm64 it does, to pair
// them. It moves no store across a call of this package, in either direction.
//
// These are release stores. They do not order a later load, as sync/atomic does.
package commit
