// Package stack tests what holds for all layers together: one sequence and no
// allocation for each I/O, the direction of imports, and that another module can build on them.
package stack
