// Package invariants switches on checks of our own code that cost too much for
// production. Build with the tag "invariants" to have them.
package invariants
