package daemon

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/store"
)

// Without an image, as after the first release, nothing says whether the state folder is the right one.
// So what was handed over and is not in the state is kept for a later process, and not dropped as a leftover.

// openAnyState opens whatever the state folder holds, and notes what that does not account for.
func (d *Daemon) openAnyState() (opened openState, err error) {
	inherited := d.descriptors.Names("")
	if len(inherited) > 0 && store.IsUnused(d.config.StateDir) {
		return opened, fmt.Errorf("state folder %s: %w; their hosts wait until state_dir is mended", d.config.StateDir, store.ErrOtherState)
	}
	keys, err := keysOf(context.Background(), d.config)
	if err != nil {
		return opened, err
	}
	if opened.store, opened.state, err = store.Open(d.config.StateDir, keys); err != nil {
		return opened, err
	}
	known := map[string]bool{}
	for _, device := range opened.state.Devices {
		known[device.Name] = true
	}
	for _, volume := range opened.state.Volumes {
		known[keyPrefix+volume.Spec.GetId()] = true
	}
	for _, name := range inherited {
		if owner := ownerOf(name); !known[owner] && !slices.Contains(d.trouble.unknown, owner) {
			d.trouble.unknown = append(d.trouble.unknown, owner)
		}
	}
	return opened, nil
}

const keyPrefix = "key."

// ownerOf returns the device that a descriptor belongs to. A volume's key stands for itself.
func ownerOf(name string) string {
	if strings.HasPrefix(name, keyPrefix) {
		return name
	}
	device, _, _ := strings.Cut(name, ".")
	return device
}

// reserving is a store in which some owners' descriptors cannot be seen or changed.
type reserving struct {
	handover.Store
	owners []string
}

func (r *reserving) isReserved(name string) bool { return slices.Contains(r.owners, ownerOf(name)) }

func (r *reserving) Put(name string, fd int) error {
	if r.isReserved(name) {
		return fmt.Errorf("%s belongs to another state folder; mend state_dir, or stop npid to release it", ownerOf(name))
	}
	return r.Store.Put(name, fd)
}

func (r *reserving) Remove(name string) {
	if !r.isReserved(name) {
		r.Store.Remove(name)
	}
}

func (r *reserving) Take(name string) (int, bool) {
	if r.isReserved(name) {
		return -1, false
	}
	return r.Store.Take(name)
}

func (r *reserving) Names(prefix string) []string {
	return slices.DeleteFunc(r.Store.Names(prefix), r.isReserved)
}
