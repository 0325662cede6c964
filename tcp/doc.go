// Package tcp is an NVMe/TCP initiator.
//
// A [Controller] is one association with a target: an admin queue, which runs
// on goroutines and is safe for concurrent use, and any number of I/O queues.
// A [Queue] is set up on a goroutine and from then on belongs to one poller.
// When one connection of an association fails, all of them are reset and keep-alives stop.
//
// A [Group] divides a poller's queues among volumes, so that a slow one holds up no other.
//
// The package never retries or reconnects. It reports what became of each
// [Command] as an [Outcome], and the caller decides what is safe to do next.
//
// # Buffers
//
// A waiting command uses no buffer. When the socket can take a write, its accel sequence runs straight into a
// pooled send buffer, behind the PDU's header. A read's sequence runs straight from the pooled receive buffer. A
// buffer goes back to the pool once the socket and the accel driver are both done with it, so an idle queue has
// none. All of a queue's buffers count against the pool, and each queue has a small reserve there that is enough
// to go on with. A queue keeps a large buffer between turns only while the pool has a quarter to spare.
//
// A queue sends large batches without a copy. For those it maps buffers of its own, counted against the pool,
// whose pages stay pinned until the target answers.
package tcp
