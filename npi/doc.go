// Package npi is the PCIe function of an NVMe drive: its configuration space,
// registers, queues, data pointers and interrupts. What commands mean is left to
// package nvmf.
//
// A link, such as package vfiouser, carries a host's accesses to a [Function].
// It calls the function on the home poller, which also runs the admin queue.
// Each I/O completion queue lies on one of the pollers with its submission
// queues, and a command stays there from fetch to interrupt.
//
// Some calls must reach the other pollers, or the descriptor store, before they
// have taken effect. The function is then [Function.Busy], and the link delays
// its answer and its next call until [Function.WhenSettled]. That never
// waits for the network.
//
// Host memory is hostile. Entries and lists are copied once and then checked,
// and only addresses are kept across a wait. A fault there sets CSTS.CFS.
//
// All state lies in a [handover.Block] of shared memory that is kept in the descriptor store.
// It is consistent between any two instructions, so a successor can adopt it
// however this process ended, and complete each command exactly once.
package npi
