// Package rig runs npid's own programs, as users would, for tests and benchmarks.
package rig

import (
	"fmt"
	"net"
	"os"
	"testing"
	"time"
)

const (
	module = "github.com/npid-project/npid"
	// Patience is how long anything may take on an overloaded machine.
	Patience = 90 * time.Second
)

var programs string

// Main runs a package's tests, and removes the programs that they built.
func Main(m *testing.M) (status int) {
	var err error
	if programs, err = os.MkdirTemp("", "npid-bin"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer os.RemoveAll(programs)
	return m.Run()
}

// Program returns the path of npid, npictl or npihost, built from this tree.
func Program(t testing.TB, name string) string {
	t.Helper()
	return Release("").Program(t, name)
}

// Folder returns a temporary folder whose path is short enough for sockets.
func Folder(t testing.TB) string {
	t.Helper()
	folder, err := os.MkdirTemp("", "npid")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(folder) })
	return folder
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// FreeAddress returns a loopback address on which nothing listens just now.
func FreeAddress(t testing.TB) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	return listener.Addr().String()
}
