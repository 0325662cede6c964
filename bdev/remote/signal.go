package remote

import "slices"

// signal wakes one goroutine. Raising it never blocks.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

func (s signal) clear() {
	select {
	case <-s:
	default:
	}
}

// notifier wakes all goroutines that wait for a change in what the fabric's mutex guards. Its methods need that
// mutex.
type notifier struct{ waiting chan struct{} }

// next returns a channel that the next broadcast closes.
func (n *notifier) next() <-chan struct{} {
	if n.waiting == nil {
		n.waiting = make(chan struct{})
	}
	return n.waiting
}

func (n *notifier) broadcast() {
	if n.waiting != nil {
		close(n.waiting)
		n.waiting = nil
	}
}

func without[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == item })
}

func removeFrom[T comparable](lists map[connKey][]T, key connKey, item T) {
	if lists[key] = without(lists[key], item); len(lists[key]) == 0 {
		delete(lists, key)
	}
}
