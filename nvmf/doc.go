// Package nvmf is what each NVMe 1.4 command means, for any transport.
//
// A [Subsystem] holds namespaces, and belongs to the control plane. A
// [Controller] is one host's view of it, and belongs to its home poller, where
// admin commands run. A [Queue] runs I/O commands, on any poller. A transport
// owns each [Request], reuses it, and gets it back once for each submission.
//
// Transports keep what only they can do: registers, creating and deleting
// queues, shadow doorbells, and finding the victim of an Abort.
//
// Each namespace is a [bdev.Disk], which checks, counts and carries out the I/O:
// this package translates commands into it. The disk's channel on a poller opens
// at the first command there, and outlives queues and resets.
package nvmf
