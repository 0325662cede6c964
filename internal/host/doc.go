// Package host is a user-space NVMe driver for a PCIe function that is served
// over vfio-user or a doorbell window. It follows NVM Express 1.4 and shares no
// code with the controller, so it drives other vfio-user controllers as well.
//
// It is stricter than a kernel: a command that completes twice, a completion for no command and a lost interrupt
// are all errors. But it never resets the device or sends a command again, so a device may be silent for up to
// Options.Timeout, as it is while the daemon restarts.
//
// There are three levels:
//
//   - [Disk] and [Controller.Admin] block, and are safe for concurrent use.
//   - A [Queue] belongs to one goroutine, which submits batches and polls. It
//     takes no lock and allocates nothing.
//   - [SubmissionRing], [CompletionRing] and the registers check nothing, and
//     are for tests that need an odd or misbehaving host.
//
// It also drives a virtio-blk device over vhost-user. That has one namespace and no admin commands or registers,
// and a Queue turns each I/O command into a virtio request.
//
// A Controller owns all DMA memory. Stop using its queues, disks and buffers
// before closing it, and its queues and disks before disabling or resetting it.
package host
