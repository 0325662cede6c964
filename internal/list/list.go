// Package list is a doubly linked list whose links lie inside its items, so that it never allocates.
//
// An item has one [Node] for each list that it can be in at once. The caller
// passes that node, so no method of the item is called and every operation is
// inlined. Zero values are ready for use, and must not be copied while linked.
package list

// Node is an item's place in a List.
type Node[T any] struct {
	next, prev *Node[T]
	list       *List[T]
	item       *T
}

// Linked reports whether the node is in a list.
func (n *Node[T]) Linked() bool { return n.list != nil }

// Next returns the item after this one, or nil.
func (n *Node[T]) Next() *T { return n.next.value() }

func (n *Node[T]) value() *T {
	if n == nil {
		return nil
	}
	return n.item
}

// List holds items in the order in which they were pushed.
type List[T any] struct {
	head, tail *Node[T]
	length     int
}

// Len is the number of items.
func (l *List[T]) Len() int { return l.length }

// Front returns the oldest item, or nil.
func (l *List[T]) Front() *T { return l.head.value() }

// Push adds item at the back. n is the item's node, and is in no list.
func (l *List[T]) Push(n *Node[T], item *T) {
	if n.list != nil {
		panic("list: item is in a list already")
	}
	n.list, n.item, n.prev = l, item, l.tail
	if l.tail == nil {
		l.head = n
	} else {
		l.tail.next = n
	}
	l.tail = n
	l.length++
}

// Contains reports whether n is in this list.
func (l *List[T]) Contains(n *Node[T]) bool { return n.list == l }

// Remove takes out the item whose node is n, and reports whether it was in this list.
func (l *List[T]) Remove(n *Node[T]) bool {
	if n.list != l {
		return false
	}
	if n.prev == nil {
		l.head = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.tail = n.prev
	} else {
		n.next.prev = n.prev
	}
	*n = Node[T]{}
	l.length--
	return true
}

// Pop takes out the oldest item, or returns nil.
func (l *List[T]) Pop() *T {
	item := l.Front()
	if item != nil {
		l.Remove(l.head)
	}
	return item
}
