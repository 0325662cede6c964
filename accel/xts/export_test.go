package xts

import "testing"

// WithEachImplementation runs test once with NewKey using each kernel that this CPU has.
func WithEachImplementation(t *testing.T, test func(*testing.T)) {
	all := implementations
	defer func() { implementations = all }()
	for i := range all {
		implementations = all[i:]
		t.Run(Implementation(), test)
	}
}
