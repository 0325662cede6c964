// Package crash lets tests stop a function between any two of the steps that a successor must tell apart.
package crash

import "sync/atomic"

var hook atomic.Pointer[func()]

// SetHook has every Point call f, or nothing if f is nil.
func SetHook(f func()) {
	if f == nil {
		hook.Store(nil)
	} else {
		hook.Store(&f)
	}
}

// Point marks a place where shared state is between two steps.
func Point() {
	if f := hook.Load(); f != nil {
		(*f)()
	}
}
