// Package tcp is an NVMe/TCP initiator.
//
// A [Controller] is one association with a target: an admin queue, which runs
// on goroutines and is safe for concurrent use, and any number of I/O queues.
// A [Queue] is set up on a goroutine and from then on belongs to one poller.
// An association lives and dies whole: when one connection fails, all are
// reset and keep-alives stop.
//
// The package never retries or reconnects. It reports what became of each
// [Command] as an [Outcome], and the caller decides what is safe to do next.
//
// # Buffers
//
// A waiting command holds no memory. When the socket can take a write, its
// sequence runs straight into a pooled send buffer, behind the PDU's header.
// A read's sequence runs straight from the pooled receive buffer. A buffer
// goes back to the pool once the socket and the accel driver are both done
// with it, so an idle queue holds none. A pooled buffer is never kept while
// waiting for another, and what cannot wait does not come from the pool.
//
// While a queue sends large batches it uses buffers of its own instead, counted
// against the pool, and lends their pages to the kernel to save a copy.
package tcp
