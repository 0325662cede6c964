// Package compat holds this tree to its two promises: a program written against
// a release keeps working, and what a release stored still opens. It builds each
// of rig.Releases from git's history, and learns from that what must be kept.
//
// Its tests have the build tag "compat". Run them with "make test-compat".
package compat
