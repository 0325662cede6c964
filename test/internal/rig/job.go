package rig

import (
	"testing"

	"github.com/npid-project/npid/internal/target"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Passphrase is that of every LUKS2 volume that a rig formats.
var Passphrase = []byte("a passphrase")

// LUKSVolume describes a LUKS2 volume that is found by discovery.
func LUKSVolume(id, discovery string, format bool) *npidv1.VolumeSpec {
	spec := Volume(id, discovery)
	spec.Encryption = &npidv1.Encryption{Luks2: &npidv1.Luks2{Passphrase: Passphrase, Format: format, RandomPassphrase: format}}
	return spec
}

// StartTargetSized is StartTarget with one volume of each size.
func StartTargetSized(t testing.TB, bytes ...uint64) *Target {
	t.Helper()
	var namespaces []target.Namespace
	for _, size := range bytes {
		namespaces = append(namespaces, target.Namespace{Bytes: size})
	}
	return startTarget(t, namespaces)
}

// Cut ends every connection to the target, which then takes new ones.
func (r *Target) Cut(t testing.TB) {
	t.Helper()
	r.running.Ports[0].Close()
	port, err := r.running.Server.Listen(r.Address)
	must(t, err)
	r.running.Ports[0] = port
}

// Rekey starts a rekey. A rate of zero is no limit, and nil is the default.
func (d *Daemon) Rekey(t testing.TB, volumeID string, rate *uint64) {
	t.Helper()
	_, err := d.Control.RekeyVolume(Context(t), &npidv1.RekeyVolumeRequest{VolumeId: volumeID, Passphrases: [][]byte{Passphrase}, BytesPerSecond: rate})
	must(t, err)
}

// Move starts a move, at a rate as for Rekey.
func (d *Daemon) Move(t testing.TB, volumeID string, to *npidv1.VolumeSpec, rate *uint64) {
	t.Helper()
	_, err := d.Control.MoveVolume(Context(t), &npidv1.MoveVolumeRequest{VolumeId: volumeID, Destination: to, BytesPerSecond: rate})
	must(t, err)
}

// AwaitJob returns a volume once it has no rekey or move.
func (d *Daemon) AwaitJob(t testing.TB, volumeID string) (v *npidv1.Volume) {
	t.Helper()
	Eventually(t, "the rekey or move to end", func() bool {
		v = d.Describe(t, volumeID)
		return v.GetJob() == nil
	})
	return v
}
