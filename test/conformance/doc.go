// Package conformance tests the controller from outside, as a host. One suite
// runs over every transport and doorbell mode, on one poller and on two,
// against the real function, controller and cipher over a device in memory.
package conformance
