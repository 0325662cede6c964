// Package fleet keeps a daemon's devices and volumes in a YAML file, and plans the calls that make a daemon match one.
//
// The file's keys are the fields of npid.v1's messages, found by reflection, so a new field needs no code here.
// The exceptions are secrets, of which a file names only the place, and one-time actions, which it cannot hold.
package fleet

import (
	"cmp"
	"fmt"
	"strings"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Device is a device's entry in a file.
type Device struct {
	Spec        *npidv1.DeviceSpec
	NQN, Serial string
	Volumes     []*Volume
	Entry
}

// Volume is a volume's entry in a file.
type Volume struct {
	Spec *npidv1.VolumeSpec // without secrets
	NSID uint32
	// SecretFiles is by the path of each secret's field, such as "encryption.key".
	SecretFiles map[string]string
	Entry
}

// Entry is what both kinds of entry have.
type Entry struct {
	Labels  map[string]string
	Limits  *npidv1.Limits
	Comment string // written above it

	lines map[string]int // by the path of a field, and "" for the entry itself
}

// Mistake is something wrong at one line of a file.
type Mistake struct {
	Line    int
	Message string
}

func (m *Mistake) Error() string { return fmt.Sprintf("line %d: %s", m.Line, m.Message) }

// line finds a field, or else the nearest that holds it.
func (e *Entry) line(path string) int {
	for e.lines[path] == 0 && path != "" {
		path = parentOf(path)
	}
	return e.lines[path]
}

func (e *Entry) mistakef(path, format string, arguments ...any) error {
	return &Mistake{e.line(path), fmt.Sprintf(format, arguments...)}
}

// refused finds the line for a daemon's refusal, which starts with the field's path if one is at fault.
func (e *Entry) refused(err error) error {
	message := strings.TrimPrefix(strings.TrimPrefix(err.Error(), "volume."), "spec.")
	path, _, _ := strings.Cut(message, ": ")
	return e.mistakef(path, "%s", message)
}

func parentOf(path string) string { return path[:max(strings.LastIndex(path, "."), 0)] }

func join(parent, name string) string { return strings.TrimPrefix(parent+"."+name, ".") }

func (e *Entry) limits() *npidv1.Limits { return cmp.Or(e.Limits, new(npidv1.Limits)) }
