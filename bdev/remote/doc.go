// Package remote is the block device whose blocks lie on NVMe/TCP targets.
//
// A [Fabric] holds the connections of a process, and a [Volume] is one
// namespace reached over them. The parts, and who owns them:
//
//	discoveryClient  a discovery endpoint and its referrals       a goroutine for each service
//	path             one address of a subsystem                   a goroutine, which reconnects
//	session          a path's controller, until it fails          that goroutine; a queue on each poller
//	scanner          validates a session's namespaces             that goroutine
//	route            a volume's validated namespace on a session  immutable, but for its atomics
//	sharing          a shared volume's reservation commands       a goroutine for each
//	keeper           an exclusive volume's reservation            a goroutine
//	channel          a volume's requests on one poller            that poller
//
// One mutex, the Fabric's, guards everything that pollers do not touch. It is
// never held across the network, and no poller takes it. Pollers learn of
// routes through an atomic pointer in the volume.
//
// # Write fences
//
// Closing a connection does not stop a write that the target already has (NVMe 2.1, 9.6). So when a write's
// outcome is unknown, its blocks get a write fence: no I/O that overlaps them is sent, from any poller, until the
// target answers or its keep-alive timer must have ended the old controller. The fence is raised before the
// request completes, so it also stops whatever the host submits next. [Intents] carries it to the next process.
// On an exclusive volume, the fence ends as soon as the target has preempted and aborted the old controller.
package remote
