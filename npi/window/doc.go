// Package window attaches a function to a host through the doorbell window: a
// file of shared memory with the registers, the doorbells and a DMA area.
// docs/reference/window.md gives the layout and the protocol.
//
// A busy host and a busy poller make no system calls. The host wakes a
// sleeping poller with a byte on a FIFO, the bell, and is woken with a futex.
// The bell also shows when the host has gone. Every host gets a new file and a
// new bell, so nothing of one reaches the next.
//
// Each Server has one goroutine, which does the work that may block: making
// files and storing descriptors. The function's home poller does the rest. The
// host can write or truncate the file at any time, so every access to it is
// guarded and nothing in it is trusted.
package window
