// Package vhost serves a [bdev.Disk] as a virtio-blk device, over the vhost-user protocol.
//
// The protocol calls its peers the front end (QEMU, libblkio) and the back end (this package). A [Device] serves
// one front end at a time. One goroutine handles its messages, and each virtqueue belongs to one poller.
//
// The connection is handed to a successor, so a front end need not reconnect, and a migration goes on through a
// restart. The socket, the guest's memory, the eventfds, the dirty log and the inflight region are in the
// descriptor store, with a block of what has been negotiated. A process that dies within a message leaves no
// usable connection. The successor then closes it, and QEMU reconnects with its own copy of the inflight region.
//
// Virtio-blk drivers have no timeout and retry nothing. A request therefore waits for as long as its volume is
// out of reach, and fails only if the volume refuses it.
//
// Titles in brackets are sections of QEMU's "Vhost-user Protocol" or of "Virtual I/O Device (VIRTIO) 1.2".
package vhost
