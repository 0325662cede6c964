package opi

import (
	"cmp"
	"context"
	"slices"

	"github.com/google/uuid"
	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// checkCiphers refuses to put a cipher on a volume that a host has without one. The plan is published by now, so the
// model refuses any such attach that comes later.
func (c *change) checkCiphers(ctx context.Context) error {
	for _, cipher := range c.after.children[encryptedVolumes] {
		pinned := c.after.bases[cipher.name].pin
		if pinned == nil || c.before.bases[cipher.name].pin != nil {
			continue
		}
		for _, id := range pinned.ids() {
			v, err := c.model.SettledVolume(ctx, id)
			if err != nil {
				return err
			}
			if isAttached(v) && v.Spec.Encryption == nil {
				return model.Errorf(model.FailedPrecondition, "%s would encrypt volume %s, which device %s shows as plaintext; remove it from there first",
					cipher.name, id, v.Device)
			}
		}
	}
	return nil
}

func isAttached(v *npidv1.Volume) bool {
	return v != nil && v.State != npidv1.VolumeState_VOLUME_STATE_DETACHING
}

// converge makes the owners' devices and volumes what the new plan says.
func (c *change) converge(ctx context.Context) error {
	devices, volumes := c.model.Origins()
	if err := c.withdraw(ctx, devices, volumes); err != nil {
		return err
	}
	_, hadDevice := devices[c.name]
	if ownsDevice(c.name) && c.after.live[c.name] != nil {
		if err := c.ensureDevice(ctx, devices); err != nil {
			return err
		}
	}
	exports := slices.DeleteFunc(slices.Clone(c.owners), func(name string) bool { return !c.after.complete(name) })
	// Those that chose an NSID go first, or the model might give it to another.
	slices.SortStableFunc(exports, func(a, b string) int { return cmp.Compare(nsidOf(c.after.live[b]), nsidOf(c.after.live[a])) })
	for _, name := range exports {
		owner := c.after.deviceOwner(name)
		v, _ := c.model.Volume(volumes[name])
		var err error
		switch {
		case isAttached(v):
			err = c.adjust(ctx, name, v)
		case c.settling:
		case name == c.name && devices[owner] == "":
			err = model.Errorf(model.FailedPrecondition, "the device of %s was deleted through another API; create that controller again, or delete it", owner)
		case name == c.name, owner == c.name && !hadDevice, !c.before.complete(name) && devices[owner] != "":
			err = c.attach(ctx, name, devices[owner])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// withdraw removes what the plan no longer calls for.
func (c *change) withdraw(ctx context.Context, devices map[string]string, volumes map[string]uuid.UUID) error {
	for _, name := range c.owners {
		if id, attached := volumes[name]; attached && !c.after.complete(name) {
			var err error
			if v, _ := c.model.Volume(id); v != nil && v.Device == devices[name] && c.after.live[name] == nil {
				err = c.model.ReleaseDevice(ctx, v.Device) // A virtio-blk drive leaves its host before its volume does.
			} else {
				err = c.model.Detach(ctx, id, "")
			}
			if err != nil {
				return err
			}
		}
	}
	for _, name := range c.owners {
		if device, exists := devices[name]; exists && c.after.live[name] == nil {
			if err := c.model.DeleteDevice(ctx, device); err != nil {
				return err
			}
		}
	}
	return nil
}

// ensureDevice makes or updates the device of the call's own object, and adds it to devices.
func (c *change) ensureDevice(ctx context.Context, devices map[string]string) (err error) {
	var request *model.DeviceRequest
	var limits *npidv1.Limits
	switch m := c.after.live[c.name].message.(type) {
	case *pb.NvmeController:
		request, err = c.controllerDevice(m.Spec, c.after.live[rootOf(c.name)].message.(*pb.NvmeSubsystem).Spec)
		limits = limitsOf(m.Spec.MaxLimit)
	case *pb.VirtioBlk:
		request, err = c.virtioDevice(m)
		limits = limitsOf(m.MaxLimit)
	}
	if err != nil {
		return err
	}
	existing := devices[c.name]
	if !c.settling {
		request.Origin, request.Limits = c.name, limits
		device, err := c.model.CreateDevice(ctx, request, nil)
		if err != nil {
			return err
		}
		devices[c.name] = device.Name
	}
	if existing != "" {
		_, err = c.model.SetLimits(ctx, existing, uuid.Nil, limits)
	}
	return err
}

func (c *change) attach(ctx context.Context, export, device string) error {
	b := c.after.bases[export]
	connection, err := c.after.connection(b.remote)
	if err != nil {
		return err
	}
	spec := &npidv1.VolumeSpec{Id: b.pin.ids()[0].String(), Connection: connection}
	if cipher := c.after.layer(c.after.ciphers, export); cipher != nil {
		if spec.Encryption, err = encryptionOf(cipher); err != nil {
			return err
		}
	}
	wanted, err := c.model.NewAttachment(spec)
	if err != nil {
		return err
	}
	wanted.Origin, wanted.KeepSettings, wanted.NSID, wanted.Limits = export, true, nsidOf(c.after.live[export]), c.after.volumeLimits(export)
	wanted.Shown = identifiersOf(c.after.live[export])
	_, err = c.model.Attach(ctx, device, wanted)
	return err
}

// adjust brings to an attached volume only what the call is about, so that an operator's other changes stay.
func (c *change) adjust(ctx context.Context, export string, v *npidv1.Volume) (err error) {
	id := uuid.MustParse(v.Spec.Id)
	locked := v.State == npidv1.VolumeState_VOLUME_STATE_LOCKED
	switch collection := collectionOf(c.name); {
	case collection == qosVolumes:
		_, err = c.model.SetLimits(ctx, "", id, c.after.volumeLimits(export))
	case locked && !c.settling && (collection == encryptedVolumes || c.name == export):
		err = c.attach(ctx, export, v.Device)
	case collection == remotes, collection == paths:
		err = c.reconnect(ctx, c.after.bases[export].remote, id, v.Spec.Connection)
	}
	return err
}

func (c *change) reconnect(ctx context.Context, remote string, id uuid.UUID, have *npidv1.Connection) error {
	if remote != rootOf(c.name) { // It only has a layer that was named through this controller.
		return nil
	}
	want, err := c.after.connection(remote)
	if err != nil {
		return err
	}
	digests := func(c *npidv1.Connection) *npidv1.Connection {
		return &npidv1.Connection{HeaderDigest: c.HeaderDigest, DataDigest: c.DataDigest}
	}
	if !proto.Equal(digests(have), digests(want)) {
		return unimplemented("tcp", "digests cannot change while volume %s is exported", id)
	}
	request := new(npidv1.UpdateVolumeRequest)
	if collectionOf(c.name) == paths {
		if slices.Equal(have.Paths, want.Paths) {
			return nil
		}
		request.Paths = &npidv1.AddressList{Addresses: want.Paths}
	} else {
		if !c.settling && len(c.result()) == 0 {
			return nil
		}
		request.Multipath, request.ClearTls = want.Multipath, want.Tls == nil && have.Tls != nil
		if want.Tls != nil {
			request.Tls = &npidv1.TlsChange{Key: want.Tls.Key}
		}
	}
	_, err = c.model.Update(ctx, id, request)
	return err
}

// checkRemovable refuses a deletion that would take from a host what the call does not name.
func (s *Service) checkRemovable(p *plan, name string) error {
	if other := p.dependent(name); other != "" {
		return model.Errorf(model.FailedPrecondition, "%s still needs %s; delete that first", other, name)
	}
	devices, volumes := s.model.Origins()
	own := map[string]bool{}
	for export, id := range volumes {
		own[id.String()] = true
		if through := p.childrenOf(p.bases[export].remote, paths); len(through) == 1 && through[0].name == name {
			return model.Errorf(model.FailedPrecondition, "%s is the last path of %s; delete that first", name, export)
		}
	}
	if devices[name] == "" {
		return nil
	}
	shown, _ := s.model.Volumes(devices[name])
	for _, v := range shown {
		if !own[v.Spec.Id] {
			return model.Errorf(model.FailedPrecondition, "device %s has volume %s, which was attached through another API; detach it there first", v.Device, v.Spec.Id)
		}
	}
	return nil
}
