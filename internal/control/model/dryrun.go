package model

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/proto"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// CheckDevice finds what is wrong with a request's own values, and changes nothing.
func CheckDevice(request *DeviceRequest) (*npidv1.CheckDeviceResponse, error) {
	return &npidv1.CheckDeviceResponse{Name: request.name, Spec: request.spec, MaxNsid: kindNamed(request.name).maxVolumes}, request.check()
}

// CheckVolume changes nothing. It compares the secrets of an attached volume, and looks for any other at its target.
func (m *Model) CheckVolume(ctx context.Context, spec *npidv1.VolumeSpec, labels map[string]string) (*npidv1.CheckVolumeResponse, error) {
	spec, err := m.ResolveID(ctx, spec)
	if err != nil {
		return nil, err
	}
	id, err := ParseID("volume.id", spec.GetId())
	if err := cmp.Or(err, checkLabels(labels)); err != nil {
		return nil, err
	}
	if v, absent := m.findVolume(id); absent == nil {
		return m.checkAttached(v, proto.CloneOf(spec))
	}
	wanted, err := m.NewAttachment(spec)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(wanted.RequireAddress(), m.checkAlias(ctx, wanted), m.admit(ctx, wanted)); err != nil {
		return nil, err
	}
	limited, cancel := m.targetDeadline(ctx)
	defer cancel()
	if err := m.parts.Fabric.Find(limited, m.searchSpec(wanted)); err != nil {
		return nil, m.targetError(ctx, "look for", id, err)
	}
	return &npidv1.CheckVolumeResponse{Volume: wanted.asked}, nil
}

func (m *Model) checkAttached(v *volume, spec *npidv1.VolumeSpec) (*npidv1.CheckVolumeResponse, error) {
	spec.Id, spec.Connection = v.id.String(), cmp.Or(spec.Connection, new(npidv1.Connection))
	if err := cmp.Or(
		completeAddresses(connectionField+".discovery", spec.Connection.Discovery, DiscoveryPort),
		completeAddresses(connectionField+".paths", spec.Connection.Paths, ioPort)); err != nil {
		return nil, err
	}
	var now volume
	m.read(func() { now = *v })
	pin, err := takePin(spec.Encryption)
	if err == nil && now.record.Spec.Encryption != nil {
		err = checkPin(pin, now.record.KeyCheck)
	}
	if err != nil {
		return nil, err
	}
	given, reply := takeSecrets(spec), &npidv1.CheckVolumeResponse{Volume: spec}
	if given.Key != "" && now.record.Spec.Encryption != nil {
		key, err := parseKey(encryptionField+".key", given)
		if err := cmp.Or(err, now.checkKey(key)); err != nil {
			return nil, err
		}
	}
	stored, _ := m.parts.Store.Unseal(spec.Id, now.record.Sealed)
	for field, secret := range targetSecrets(given) {
		reply.SecretsDiffer = reply.SecretsDiffer || conflicts(secret, targetSecrets(stored)[field])
	}
	return reply, nil
}
