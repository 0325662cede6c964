package opi

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"

	"github.com/google/uuid"
	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const refField = "volume_name_ref"

// diskName is how SPDK names a remote controller's namespace.
var diskName = regexp.MustCompile(`^([A-Za-z0-9][A-Za-z0-9._-]{0,62})n([1-9][0-9]{0,8})$`)

// pin is the remote namespace that a reference meant when it was first looked up. A target may give the NSID to
// another volume, and two remote controllers may reach the same one, so only its ids tell what it is.
type pin struct {
	Remote string    `json:"remote"`
	NSID   uint32    `json:"nsid"`
	UUID   uuid.UUID `json:"uuid,omitzero"`
	NGUID  uuid.UUID `json:"nguid,omitzero"`
}

func pinOf(remote string, v *npidv1.RemoteVolume) *pin {
	p := &pin{Remote: remote, NSID: v.Nsid}
	p.UUID, _ = uuid.Parse(v.Uuid) // Either may be empty.
	p.NGUID, _ = uuid.Parse(v.Nguid)
	return p
}

func (p *pin) ids() []uuid.UUID {
	return slices.DeleteFunc([]uuid.UUID{p.UUID, p.NGUID}, func(id uuid.UUID) bool { return id == uuid.Nil })
}

// base is the remote namespace at the bottom of a chain of references, as far as that is known.
type base struct {
	remote string
	nsid   uint32
	pin    *pin     // nil until the remote controller has had a path
	via    []string // the layers on the way down, and the remote controller
}

// keys identify the volume among those of a plan.
func (b base) keys() (keys []string) {
	if b.pin != nil {
		for _, id := range b.pin.ids() {
			keys = append(keys, id.String())
		}
	} else if b.remote != "" {
		keys = append(keys, fmt.Sprint(b.remote, "/", b.nsid))
	}
	return keys
}

// refOf is empty for a kind that refers to no volume.
func refOf(o *object) string {
	switch m := o.message.(type) {
	case *pb.NvmeNamespace:
		return m.Spec.GetVolumeNameRef()
	case interface{ GetVolumeNameRef() string }:
		return m.GetVolumeNameRef()
	}
	return ""
}

func requireRef(o *object) error {
	if refOf(o) == "" {
		return model.Invalidf(refField, "is required")
	}
	return nil
}

// resolve follows an object's reference down. A chain may end at an object that has not arrived yet.
func (p *plan) resolve(o *object) (b base, err error) {
	for o.Pin == nil {
		var layer string
		switch layer, b.remote, b.nsid, err = p.parseRef(refOf(o)); {
		case err != nil:
			return b, err
		case layer == "" && len(p.childrenOf(b.remote, paths)) > 0:
			return b, model.Errorf(model.NotFound, "%s refers to NSID %d of %s, which has no such namespace with a UUID or an NGUID", o.name, b.nsid, b.remote)
		case layer == "":
			b.via = append(b.via, b.remote)
			return b, nil
		case slices.Contains(b.via, layer):
			return b, model.Invalidf(refField, "%s would lie on itself", layer)
		}
		if b.via, o = append(b.via, layer), p.live[layer]; o == nil {
			return b, nil
		}
	}
	return base{o.Pin.Remote, o.Pin.NSID, o.Pin, append(b.via, o.Pin.Remote)}, nil
}

// parseRef returns either the name of a layer, or a remote controller's name and an NSID.
func (p *plan) parseRef(ref string) (layer, remote string, nsid uint32, err error) {
	encrypted, limited := encryptedVolumes+"/"+ref, qosVolumes+"/"+ref
	switch {
	case checkName("", ref, encryptedVolumes) == nil, checkName("", ref, qosVolumes) == nil:
		return ref, "", 0, nil
	case p.live[encrypted] != nil && p.live[limited] != nil:
		return "", "", 0, model.Invalidf(refField, "%s would be both %s and %s", ref, encrypted, limited)
	case p.live[encrypted] != nil:
		return encrypted, "", 0, nil
	case p.live[limited] != nil:
		return limited, "", 0, nil
	}
	if remote, nsid = parseRemoteNamespace(ref); remote == "" {
		err = model.Errorf(model.NotFound, "%s: there is no volume %.200q; name a remote namespace, as in nvme0n1 or by its UUID, "+
			"or an encrypted or QoS volume, in full if it is yet to be made", refField, ref)
	}
	return "", remote, nsid, err
}

// parseRemoteNamespace takes a disk's name, alone or in a resource's. It returns nothing for any other text.
func parseRemoteNamespace(text string) (remote string, nsid uint32) {
	parts := diskName.FindStringSubmatch(path.Base(text))
	if parts == nil {
		return "", 0
	}
	remote = remotes + "/" + parts[1]
	if text != parts[0] && text != path.Join(remote, remoteNamespaces, parts[0]) {
		return "", 0
	}
	number, _ := strconv.ParseUint(parts[2], 10, 32) // The pattern bounds it.
	return remote, uint32(number)
}

// list asks a remote controller's target for its namespaces.
func (s *Service) list(ctx context.Context, remote *object, through []*object) ([]*npidv1.RemoteVolume, error) {
	if len(through) == 0 {
		return nil, nil
	}
	connection, err := connectionOf(remote, through)
	if err != nil {
		return nil, err
	}
	found, err := s.model.Discover(ctx, connection)
	switch {
	case err != nil || len(found) == 0:
		return nil, err
	case found[0].Error != "":
		return nil, model.Errorf(model.Unreachable, "%s: %s", remote.name, found[0].Error)
	}
	return found[0].Volumes, nil
}

// lookUp returns the pin of a new object. It is nil if that refers to a layer, or to what cannot be asked for yet.
func (s *Service) lookUp(ctx context.Context, o *object) (*pin, error) {
	p, ref := s.plan.Load(), refOf(o)
	layer, remote, nsid, unknown := p.parseRef(ref)
	if id, err := uuid.Parse(ref); err == nil && unknown != nil {
		return s.search(ctx, p, id)
	}
	if layer != "" || p.live[remote] == nil {
		return nil, nil
	}
	for _, other := range p.live { // One name means one volume, so that no export misses the layers on that name.
		if otherRemote, otherNSID := parseRemoteNamespace(refOf(other)); other.Pin != nil && otherRemote == remote && otherNSID == nsid {
			return other.Pin, nil
		}
	}
	volumes, err := s.list(ctx, p.live[remote], p.childrenOf(remote, paths))
	return pinAt(remote, nsid, volumes), err
}

func pinAt(remote string, nsid uint32, volumes []*npidv1.RemoteVolume) *pin {
	for _, v := range volumes {
		if v.Nsid == nsid && v.Id != "" {
			return pinOf(remote, v)
		}
	}
	return nil
}

// search asks all remote controllers at once, so that one whose target is down delays no volume of another.
func (s *Service) search(ctx context.Context, p *plan, id uuid.UUID) (*pin, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type answer struct {
		pin *pin
		err error
	}
	answers := make(chan answer, len(p.children[remotes]))
	for _, remote := range p.children[remotes] {
		go func() {
			volumes, err := s.list(ctx, remote, p.childrenOf(remote.name, paths))
			for _, v := range volumes {
				if found := pinOf(remote.name, v); slices.Contains(found.ids(), id) {
					answers <- answer{pin: found}
					return
				}
			}
			answers <- answer{err: err}
		}()
	}
	var failure error
	for range cap(answers) {
		a := <-answers
		if a.pin != nil {
			return a.pin, nil
		}
		failure = cmp.Or(failure, a.err)
	}
	return nil, cmp.Or(failure, model.Errorf(model.NotFound, "%s: no remote controller has volume %s", refField, id))
}

// pinWaiting pins the objects that came before a remote controller's first path.
func (p *plan) pinWaiting(next objects, remote string, volumes []*npidv1.RemoteVolume) {
	for name, b := range p.bases {
		if b.pin == nil && slices.Equal(b.via, []string{remote}) {
			pinned := *next[name]
			pinned.Pin = pinAt(remote, b.nsid, volumes)
			next[name] = &pinned
		}
	}
}
