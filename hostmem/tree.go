package hostmem

import "math/rand/v2"

// node is a treap of ranges in order of address. A node never changes once it is in a
// table: an edit copies the path to it, so pollers can go on reading the old tree.
type node struct {
	first, last uint64 // of the range, here so that a search touches only nodes
	left, right *node
	priority    uint64 // random, so that a host cannot choose addresses that make the tree deep
	value       *Range
}

func leaf(r *Range) *node {
	return &node{first: r.Address, last: r.last(), priority: rand.Uint64(), value: r}
}

func (n *node) with(left, right *node) *node {
	if left == n.left && right == n.right {
		return n
	}
	changed := *n
	changed.left, changed.right = left, right
	return &changed
}

// split divides a tree into the ranges that are before some point, and the rest.
func (n *node) split(isBefore func(*node) bool) (before, rest *node) {
	switch {
	case n == nil:
		return nil, nil
	case isBefore(n):
		before, rest = n.right.split(isBefore)
		return n.with(n.left, before), rest
	default:
		before, rest = n.left.split(isBefore)
		return before, n.with(rest, n.right)
	}
}

// join makes one tree of two, of which low has the lower addresses.
func join(low, high *node) *node {
	switch {
	case low == nil:
		return high
	case high == nil:
		return low
	case low.priority > high.priority:
		return low.with(low.left, join(low.right, high))
	default:
		return high.with(join(low, high.left), high.right)
	}
}

// around divides a tree into the ranges that have an address from first to last, and those on either side.
func (n *node) around(first, last uint64) (below, within, above *node) {
	below, rest := n.split(func(n *node) bool { return n.last < first })
	within, above = rest.split(func(n *node) bool { return n.first <= last })
	return below, within, above
}

// walk visits the ranges in order, until yield returns false.
func (n *node) walk(yield func(*Range) bool) bool {
	return n == nil || n.left.walk(yield) && yield(n.value) && n.right.walk(yield)
}
