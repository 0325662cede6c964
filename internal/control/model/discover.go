package model

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/google/uuid"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev/remote"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const eui64Digits = 16

// trimIDPrefix takes off what Linux puts before a UUID or an NGUID in a disk's wwid.
func trimIDPrefix(text string) string {
	text = strings.ToLower(strings.TrimSpace(text))
	return strings.TrimPrefix(strings.TrimPrefix(text, "uuid."), "eui.")
}

// Discover lists what a target offers. Errors name the connection's fields as those of a volume.
func (m *Model) Discover(ctx context.Context, connection *npidv1.Connection) ([]*npidv1.RemoteSubsystem, error) {
	wanted, err := m.NewAttachment(&npidv1.VolumeSpec{Id: uuid.Max.String(), Connection: connection})
	if err == nil {
		err = wanted.RequireAddress()
	}
	if err != nil {
		return nil, err
	}
	limited, cancel := m.targetDeadline(ctx)
	defer cancel()
	found, err := m.parts.Fabric.Survey(limited, m.searchSpec(wanted))
	if err != nil {
		return nil, Errorf(attachErrorKind(ctx, err), "discover: %v", textOf(err))
	}
	var all []*npidv1.RemoteSubsystem
	for _, subsystem := range found {
		message := &npidv1.RemoteSubsystem{Nqn: strings.ToValidUTF8(subsystem.NQN, "?"), Error: textOf(subsystem.Err)}
		for _, path := range subsystem.Paths {
			message.Paths = append(message.Paths, strings.ToValidUTF8(path.Address, "?"))
		}
		for _, ns := range subsystem.Namespaces {
			message.Volumes = append(message.Volumes, m.describeRemote(ns))
		}
		all = append(all, message)
	}
	return all, nil
}

// searchSpec is enough to look for a volume, and not to open it.
func (m *Model) searchSpec(wanted *Attachment) remote.Spec {
	c := wanted.spec.Connection
	moved, _ := uuid.Parse(wanted.spec.RemoteId) // zero if there is none
	return remote.Spec{
		ID: cmp.Or(moved, wanted.id), HostNQN: c.Hostnqn, SubNQN: c.Subnqn, Discovery: endpoints(c.Discovery), Paths: endpoints(c.Paths),
		Settings: func(target remote.Target) remote.Settings { return m.config.Fabric.Settings(target, wanted.connection) },
	}
}

func (m *Model) describeRemote(ns remote.Surveyed) *npidv1.RemoteVolume {
	message := &npidv1.RemoteVolume{Nsid: ns.NSID, BlockBytes: uint32(ns.BlockBytes), Blocks: ns.Blocks, Error: textOf(ns.Err)}
	if ns.EUI64 != [8]byte{} {
		message.Eui64 = hex.EncodeToString(ns.EUI64[:])
	}
	if ns.NGUID != uuid.Nil {
		message.Nguid, message.Id = hex.EncodeToString(ns.NGUID[:]), uuid.UUID(ns.NGUID).String()
	}
	if ns.UUID != uuid.Nil {
		message.Uuid = uuid.UUID(ns.UUID).String()
		message.Id = message.Uuid
	}
	if v := m.attachedAs(ns.UUID, ns.SubNQN); v != nil {
		message.Id, message.Device = v.id.String(), v.device.name
	} else if v := m.attachedAs(ns.NGUID, ns.SubNQN); v != nil {
		message.Id, message.Device = v.id.String(), v.device.name
	}
	return message
}

// attachedAs returns the volume that has id as either of its ids. The subsystem may be empty.
func (m *Model) attachedAs(id uuid.UUID, subNQN string) (found *volume) {
	m.read(func() {
		for _, v := range m.volumes {
			if known := &v.record.Remote; id != uuid.Nil && (known.NGUID == id || known.UUID == id) && !conflicts(subNQN, known.SubNQN) {
				found = v
			}
		}
	})
	return found
}

// ResolveID asks the target for the id of a volume that is named by its NSID or EUI-64. It returns other specs as they are.
func (m *Model) ResolveID(ctx context.Context, spec *npidv1.VolumeSpec) (*npidv1.VolumeSpec, error) {
	matches, err := parseIndirectID(spec)
	if matches == nil {
		return spec, err
	}
	subsystems, err := m.Discover(ctx, spec.Connection)
	if err != nil {
		return nil, err
	}
	var found []*npidv1.RemoteVolume
	var others []string
	for _, subsystem := range subsystems {
		if subsystem.Error != "" {
			err = Errorf(Unreachable, "look for volume %s in %s: %s", spec.Id, subsystem.Nqn, subsystem.Error)
		}
		for _, v := range subsystem.Volumes {
			if others = append(others, fmt.Sprintf("%s (NSID %d)", v.Id, v.Nsid)); matches(v) {
				found = append(found, v)
			}
		}
	}
	switch {
	case len(found) == 0:
		examples := cmp.Or(strings.Join(others[:min(len(others), 3)], ", "), "none")
		return nil, cmp.Or(err, Errorf(NotFound, "%v: no namespace is %s; the target has %s", remote.ErrNotFound, spec.Id, examples))
	case slices.ContainsFunc(found, func(v *npidv1.RemoteVolume) bool { return v != found[0] }):
		return nil, Invalidf("volume.id", "%d namespaces are %s; name the subsystem, or use the UUID", len(found), spec.Id)
	case found[0].Id == "":
		return nil, Errorf(FailedPrecondition, "%s: %s", spec.Id, found[0].Error)
	}
	spec = proto.CloneOf(spec)
	spec.Id = found[0].Id
	return spec, nil
}

// parseIndirectID returns nil for an id that needs no look-up.
func parseIndirectID(spec *npidv1.VolumeSpec) (matches func(*npidv1.RemoteVolume) bool, err error) {
	text := strings.ToLower(strings.TrimSpace(spec.GetId()))
	if digits, ok := strings.CutPrefix(text, "eui."); ok && len(digits) == eui64Digits {
		return func(v *npidv1.RemoteVolume) bool { return v.Eui64 == digits }, nil
	}
	digits, ok := strings.CutPrefix(text, "nsid.")
	if !ok {
		return nil, nil
	}
	nsid, err := strconv.ParseUint(digits, 10, 32)
	if err != nil || nsid == 0 {
		return nil, Invalidf("volume.id", "want a number from 1 after nsid.")
	}
	if spec.Connection.GetSubnqn() == "" {
		return nil, Invalidf(connectionField+".subnqn", "is needed to find a volume by its NSID")
	}
	return func(v *npidv1.RemoteVolume) bool { return v.Nsid == uint32(nsid) }, nil
}
