// Package vfiouser attaches an [npi.Function] to a host over the vfio-user
// protocol, as QEMU, cloud-hypervisor and SPDK speak it.
//
// A [Server] has one client at a time, and runs on its function's home poller.
// It handles messages in order, one at a time, and never waits for the network:
// only for the other pollers, or for the descriptor store, which it calls from a
// goroutine. It sends no request of its own, so the client must share its memory.
//
// The bytes on their way in and out lie in the function's state block, and every
// descriptor is stored before it is acknowledged. A successor therefore takes the
// connection up at the byte where it was left.
package vfiouser
