package model

import (
	"bytes"
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// maxAddresses bounds each of a volume's lists of addresses.
const maxAddresses = 32

// volumeChange is a checked update of a volume.
type volumeChange struct {
	record     store.Volume
	connection config.Connection
	added      []string // the paths and discovery endpoints that are new or enabled again, and so must connect
}

// needsProbe reports whether more changes than the multipath policy.
func (c *volumeChange) needsProbe(old store.Volume) bool {
	was := proto.CloneOf(old.Spec.Connection)
	was.Multipath = c.record.Spec.Connection.Multipath
	return !proto.Equal(was, c.record.Spec.Connection) || !slices.Equal(old.Disabled, c.record.Disabled) || !bytes.Equal(old.Sealed, c.record.Sealed)
}

// planChange works out what a request makes of a volume, and changes nothing.
func (m *Model) planChange(v *volume, request *npidv1.UpdateVolumeRequest) (*volumeChange, error) {
	if !known(policies, request.Multipath) {
		return nil, Invalidf("multipath", "%d is unknown", request.Multipath)
	}
	request = proto.CloneOf(request)
	if err := cmp.Or(
		completeAddresses("paths", request.Paths.GetAddresses(), ioPort),
		completeAddresses("discovery", request.Discovery.GetAddresses(), DiscoveryPort),
		completeAddresses("disable_paths", request.DisablePaths, ioPort),
		completeAddresses("enable_paths", request.EnablePaths, ioPort)); err != nil {
		return nil, err
	}
	change := &volumeChange{record: v.record}
	change.record.Spec = proto.CloneOf(v.record.Spec)
	old, next := v.record.Spec.Connection, change.record.Spec.Connection
	next.Multipath = cmp.Or(request.Multipath, next.Multipath)
	if request.Paths != nil {
		next.Paths = request.Paths.Addresses
	}
	if request.Discovery != nil {
		next.Discovery = request.Discovery.Addresses
	}
	if len(next.Paths)+len(next.Discovery) == 0 {
		return nil, Errorf(Invalid, "volume %s would have neither a path nor a discovery endpoint", v.id)
	}
	if len(except(old.Discovery, next.Discovery)) > 0 {
		change.record.Remote.Discovered = nil // They may have come from an endpoint that goes.
	}
	if len(next.Paths) > 0 {
		next.Subnqn = cmp.Or(next.Subnqn, v.record.Remote.SubNQN)
	}
	change.added = slices.Concat(except(next.Paths, old.Paths), except(next.Discovery, old.Discovery))
	if err := change.switchPaths(v.record, request); err != nil {
		return nil, err
	}
	return change, m.changeSecrets(change, request)
}

// switchPaths disables and enables paths. A direct path that is removed is no longer remembered as disabled.
func (c *volumeChange) switchPaths(old store.Volume, request *npidv1.UpdateVolumeRequest) error {
	next := c.record.Spec.Connection
	paths := slices.Concat(next.Paths, old.Disabled)
	for _, endpoint := range old.Remote.Discovered {
		paths = append(paths, endpoint.Address)
	}
	if unknown := except(slices.Concat(request.DisablePaths, request.EnablePaths), paths); len(unknown) > 0 {
		return Errorf(NotFound, "volume %s has no path %s", old.Spec.Id, unknown[0])
	}
	if len(except(request.DisablePaths, request.EnablePaths)) < len(request.DisablePaths) {
		return Invalidf("enable_paths", "has a path that is in disable_paths too")
	}
	disabled := except(old.Disabled, slices.Concat(request.EnablePaths, except(old.Spec.Connection.Paths, next.Paths)))
	if len(next.Discovery) == 0 {
		disabled = except(disabled, except(disabled, next.Paths))
	}
	c.record.Disabled = union(disabled, request.DisablePaths)
	c.added = append(c.added, except(old.Disabled, c.record.Disabled)...)
	return nil
}

// changeSecrets lays the request's secrets over the stored ones, and seals them again if they differ.
func (m *Model) changeSecrets(change *volumeChange, request *npidv1.UpdateVolumeRequest) (err error) {
	spec := change.record.Spec
	c := spec.Connection
	stored, unreadable := m.parts.Store.Unseal(spec.Id, change.record.Sealed)
	if unreadable != nil && (c.Authentication != nil || c.Tls != nil || request.Authentication != nil || request.Tls != nil) {
		return Errorf(FailedPrecondition, "the stored secrets of volume %s cannot be read, so attach it again with them first", spec.Id)
	}
	secrets := stored
	if request.ClearAuthentication {
		c.Authentication, secrets.HostSecret, secrets.ControllerSecret = nil, "", ""
	}
	if request.ClearTls {
		c.Tls, secrets.TLSKey = nil, ""
	}
	if a := request.Authentication; a != nil {
		c.Authentication = new(npidv1.Authentication)
		secrets.HostSecret, secrets.ControllerSecret = cmp.Or(a.HostSecret, secrets.HostSecret), cmp.Or(a.ControllerSecret, secrets.ControllerSecret)
	}
	if t := request.Tls; t != nil {
		was := cmp.Or(c.Tls, new(npidv1.Tls))
		c.Tls = &npidv1.Tls{
			IdentityVersion: *cmp.Or(t.IdentityVersion, &was.IdentityVersion),
			LegacyLabels:    *cmp.Or(t.LegacyLabels, &was.LegacyLabels),
			Identity:        *cmp.Or(t.Identity, &was.Identity),
		}
		secrets.TLSKey = cmp.Or(t.Key, secrets.TLSKey)
	}
	if secrets != stored {
		change.record.Sealed = m.seal(spec, secrets)
		change.record.SecretFiles = withoutOutdated(change.record.SecretFiles, stored, secrets)
	}
	change.connection, err = parseConnection("", c, secrets)
	return err
}

// except returns the addresses that are not among others, however each is spelled.
func except(addresses, others []string) []string {
	return slices.DeleteFunc(slices.Clone(addresses), func(address string) bool {
		return slices.ContainsFunc(others, func(other string) bool { return sameAddress(address, other) })
	})
}

// union appends those of more that are new.
func union(addresses, more []string) []string {
	addresses = slices.Clone(addresses)
	for i := range more {
		addresses = append(addresses, except(more[i:i+1], addresses)...)
	}
	return addresses
}

func sameAddress(a, b string) bool {
	first, errFirst := netip.ParseAddrPort(a)
	second, errSecond := netip.ParseAddrPort(b)
	if errFirst != nil || errSecond != nil {
		return strings.EqualFold(a, b)
	}
	return first.Addr().Unmap() == second.Addr().Unmap() && first.Port() == second.Port()
}
