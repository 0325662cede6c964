// Package remote is the block device whose blocks lie on NVMe/TCP targets.
//
// A [Fabric] holds the connections of a process, and a [Volume] is one
// namespace reached over them. The parts, and who owns them:
//
//	directory  a discovery endpoint and its referrals   a goroutine for each service
//	path       one address of a subsystem               a goroutine, which reconnects
//	session    a path's controller, until it fails      that goroutine; a queue on each poller
//	route      a volume's checked namespace on a session  immutable, but for its atomics
//	channel    a volume's requests on one poller        that poller
//
// One mutex, the Fabric's, guards everything that pollers do not touch. It is
// never held across the network, and no poller takes it. Pollers learn of
// routes through an atomic pointer in the volume.
//
// # Fencing
//
// Closing a connection does not stop a write that the target already has. So
// when a write's fate is unknown its blocks are fenced: nothing that overlaps
// them is sent, from any poller, until the target answers or its keep-alive
// timer must have ended the old controller. A fence goes up before its request
// completes, so whatever a host submits in answer sees it.
package remote
