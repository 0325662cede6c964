package model

import (
	"fmt"
	"slices"
	"strings"

	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// deviceKind is all that the model knows of one kind of device.
type deviceKind struct {
	handlePrefix string
	namePrefix   string // what a handle leaves out of a name
	maxVolumes   uint32
	// isItsVolume says that a host sees no controller: no NQN, no serial number apart from the volume's, and nothing without it.
	isItsVolume bool
	hasFolder   bool // in the run folder, with the device's name
	// number orders the kind's devices by their names. It is negative for a name of another kind.
	number       func(name string) int
	withDefaults func(*Model, *npidv1.DeviceSpec) *npidv1.DeviceSpec
	// merge returns a device's spec after it is created again.
	merge       func(present, wanted *npidv1.DeviceSpec) (*npidv1.DeviceSpec, error)
	newFrontEnd func(*Model, store.Device) (frontEnd, error)
}

// deviceKinds is in the order in which devices are listed.
var deviceKinds = []*deviceKind{
	&pcieKind,
	&virtioKind,
	&tcpKind, // last, since it takes any name
}

func kindNamed(name string) *deviceKind {
	return deviceKinds[slices.IndexFunc(deviceKinds, func(kind *deviceKind) bool { return kind.number(name) >= 0 })]
}

func handleOf(name string) string {
	kind := kindNamed(name)
	return kind.handlePrefix + strings.TrimPrefix(name, kind.namePrefix)
}

// ParseHandle returns a name to look up, and never one to build a path from.
func ParseHandle(field, handle string) (string, error) {
	for _, kind := range deviceKinds {
		if name, ok := strings.CutPrefix(handle, kind.handlePrefix); ok && name != "" && kindNamed(kind.namePrefix+name) == kind {
			return kind.namePrefix + name, nil
		} else if ok {
			return handle, nil // No device has such a name.
		}
	}
	return "", &Error{Kind: NotFound, Field: field, Message: fmt.Sprintf("%.256q is not a handle from CreateDevice", handle)}
}
