package model

// enumFor looks a table up backwards.
func enumFor[E, V comparable](table map[E]V, value V) (none E) {
	for enum, other := range table {
		if other == value {
			return enum
		}
	}
	return none
}

// known reports whether enum is unspecified or in table.
func known[E ~int32, V any](table map[E]V, enum E) bool {
	_, ok := table[enum]
	return ok || enum == 0
}
