// Package stack tests what holds for all layers together: one sequence and no
// allocation for each I/O, and the direction of imports.
package stack
