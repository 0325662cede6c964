// Package tcp is an NVMe/TCP initiator.
//
// A [Controller] is one association with a target: an admin queue, which runs
// on goroutines and is safe for concurrent use, and any number of I/O queues.
// A [Queue] is set up on a goroutine and from then on belongs to one poller.
// When one connection of an association fails, all of them are reset and keep-alives stop.
//
// The package never retries or reconnects. It reports what became of each
// [Command] as an [Outcome], and the caller decides what is safe to do next.
//
// # Buffers
//
// A waiting command uses no buffer. When the socket can take a write, its accel sequence runs straight into a
// pooled send buffer, behind the PDU's header. A read's sequence runs straight from the pooled receive buffer. A
// buffer goes back to the pool once the socket and the accel driver are both done with it, so an idle queue has
// none. To avoid deadlock, a queue never keeps one pooled buffer while it waits for another, and memory that it
// cannot wait for, such as a bounce buffer, does not come from the pool.
//
// A queue sends large batches without a copy. For those it maps buffers of its own, counted against the pool,
// whose pages stay pinned until the target answers.
package tcp
