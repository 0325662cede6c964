package opi

import (
	"cmp"
	"path"
	"slices"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"

	"github.com/npid-project/npid/internal/control/model"
)

// plan is a set of objects, and what follows from them. It never changes.
type plan struct {
	all  objects
	live objects // those that are not being deleted

	children map[string][]*object // the live ones, by parent and collection, as in "nvmeSubsystems/a/nvmeControllers"
	bases    map[string]base      // by the name of each object that refers to a volume

	// A layer applies to its base in place, by whichever name that is exported. These have each of the base's keys.
	ciphers, limits objects

	faults map[string]error // by object; no change may add one
}

func newPlan(all objects) *plan {
	p := &plan{
		all: all, live: objects{}, children: map[string][]*object{}, bases: map[string]base{},
		ciphers: objects{}, limits: objects{}, faults: map[string]error{},
	}
	for _, name := range all.names() {
		if o := all[name]; !o.Deleting {
			p.live[name], p.children[path.Dir(name)] = o, append(p.children[path.Dir(name)], o)
		}
	}
	exports, nqns := objects{}, objects{}
	for _, name := range p.live.names() {
		o := p.live[name]
		var err error
		if refOf(o) != "" {
			p.bases[name], err = p.resolve(o)
		}
		p.faults[name] = cmp.Or(err, p.enter(o, exports, nqns))
	}
	return p
}

// enter records what only one object may have, and checks an object against its relatives.
func (p *plan) enter(o *object, exports, nqns objects) error {
	keys := p.bases[o.name].keys()
	switch m := o.message.(type) {
	case *pb.EncryptedVolume:
		if other := claim(p.ciphers, keys, o); other != nil {
			return unimplemented("volume_name_ref", "%s and %s would both encrypt one volume", other.name, o.name)
		}
	case *pb.QosVolume:
		if other := claim(p.limits, keys, o); other != nil {
			return unimplemented("volume_name_ref", "%s and %s would both limit one volume", other.name, o.name)
		}
	case *pb.NvmeNamespace, *pb.VirtioBlk:
		if other := claim(exports, append(keys, identifierKeys(o)...), o); other != nil {
			return model.Errorf(model.AlreadyExists, "%s and %s would export the same volume, or the same identifier", other.name, o.name)
		}
	case *pb.NvmeSubsystem:
		if other := claim(nqns, []string{m.Spec.GetNqn()}, o); other != nil {
			return model.Errorf(model.AlreadyExists, "%s and %s would have the same NQN", other.name, o.name)
		}
		return p.checkSubsystem(m)
	case *pb.NvmeRemoteController:
		return p.checkPaths(m)
	}
	return nil
}

// claim gives o the keys, and returns another object that had one.
func claim(holders objects, keys []string, o *object) (other *object) {
	for _, key := range keys {
		if holders[key] == nil {
			holders[key] = o
		} else if holders[key] != o {
			other = holders[key]
		}
	}
	return other
}

func (p *plan) childrenOf(parent, collection string) []*object {
	return p.children[parent+"/"+collection]
}

// layer returns the one of ciphers or limits that applies to an object's volume, or nil.
func (p *plan) layer(layers objects, name string) *object {
	for _, key := range p.bases[name].keys() {
		if layers[key] != nil {
			return layers[key]
		}
	}
	return nil
}

func ownsDevice(name string) bool {
	return collectionOf(name) == controllers || collectionOf(name) == virtioBlks
}

func ownsVolume(name string) bool {
	return collectionOf(name) == namespaces || collectionOf(name) == virtioBlks
}

// deviceOwner returns the name of the object whose device shows an export, or nothing.
func (p *plan) deviceOwner(export string) string {
	if ownsDevice(export) {
		return export
	}
	for _, controller := range p.childrenOf(rootOf(export), controllers) {
		return controller.name
	}
	return ""
}

// complete reports whether an export has all the objects that it needs.
func (p *plan) complete(export string) bool {
	b := p.bases[export]
	return b.pin != nil && p.faults[export] == nil && len(p.childrenOf(b.remote, paths)) > 0 && p.deviceOwner(export) != ""
}

// uses lists the names that bear on an object, its own among them.
func (p *plan) uses(name string) []string {
	b := p.bases[name]
	names := append([]string{name, rootOf(name)}, b.via...)
	if owner := p.deviceOwner(name); owner != "" && ownsVolume(name) {
		names = append(names, owner)
	}
	for _, o := range append(slices.Clone(p.childrenOf(b.remote, paths)), p.layer(p.ciphers, name), p.layer(p.limits, name)) {
		if o != nil {
			names = append(append(names, o.name), p.bases[o.name].via...)
		}
	}
	return names
}

// dependent returns the name of an object that must go before the named one can, or nothing.
func (p *plan) dependent(name string) string {
	for _, other := range p.all.names() {
		cipher := p.layer(p.ciphers, other)
		if other != name && (rootOf(other) == name || slices.Contains(p.bases[other].via, name)) ||
			ownsVolume(other) && cipher != nil && cipher.name == name {
			return other
		}
	}
	return ""
}
