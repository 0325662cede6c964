// Package ublk gives Linux a block device for each namespace of an NVMe controller, through the kernel's ublk driver.
//
// A disk outlives the process. When its server goes, the kernel keeps it, holds its I/O, and gives every unfinished
// request to the next server. A server that loses its controller does the same to itself, and starts a new session.
//
// Three rules keep data safe:
//
//   - A session takes over a disk only after it has enabled the controller. A device has one host at a time, and
//     resets when that one leaves. The old host's writes have by then ended or got a write fence, so none can land on
//     top of a later write.
//   - The kernel stores a hash of the device's path and the volume's id with each disk. A successor goes by that
//     mark, and never by an NSID or a disk's number.
//   - npid reuses an NSID once Identify has shown the host that it is inactive. So a session never asks for the list of
//     namespaces, and identifies a disk's NSID only while that disk has no command outstanding.
//
// Each disk has one thread, one ublk queue and one NVMe queue of the same depth. The kernel copies straight to and from
// the DMA memory. An I/O takes no lock and allocates nothing.
package ublk
