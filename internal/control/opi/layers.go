package opi

import (
	"encoding/hex"
	"math"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// OPI's units. Its megabyte is SPDK's, to which the bridges pass it.
const kilo, mega = 1000, 1 << 20

var (
	encryptedKind = kind{new(pb.EncryptedVolume), nil, admitEncrypted}
	qosKind       = kind{new(pb.QosVolume), []string{"limits"}, admitQoS}

	keyBytes = map[pb.EncryptionType]int{pb.EncryptionType_ENCRYPTION_TYPE_AES_XTS_128: 32, pb.EncryptionType_ENCRYPTION_TYPE_AES_XTS_256: 64}
)

func admitEncrypted(s *Service, o, old *object) error {
	volume := o.message.(*pb.EncryptedVolume)
	raw, want := volume.Key, keyBytes[volume.Cipher]
	defer clear(raw)
	volume.Key = nil
	o.Layout, o.KeyStorage = model.TweakLayout(s.config.Volumes.Layout), npidv1.KeyStorage_KEY_STORAGE_WRAPPED
	if s.config.Keys.Storage == config.StorageNone {
		o.KeyStorage = npidv1.KeyStorage_KEY_STORAGE_NONE
	}
	if old != nil {
		o.Layout, o.KeyStorage, o.KeyCheck, o.secrets, o.sealed = old.Layout, old.KeyStorage, old.KeyCheck, old.secrets, old.sealed
	}
	switch {
	case volume.Cipher == pb.EncryptionType_ENCRYPTION_TYPE_UNSPECIFIED:
		return model.Invalidf("cipher", "is required")
	case want == 0:
		return unimplemented("cipher", "npid has AES_XTS_128 and AES_XTS_256")
	case old != nil && len(raw) == 0: // No reply has the key, so a resource that was read and sent back keeps it.
		return nil
	case len(raw) != want:
		return model.Invalidf("key", "want %d bytes, which are the data key and then the tweak key, and not %d", want, len(raw))
	}
	key, err := crypto.NewKey(raw[:want/2], raw[want/2:])
	if err != nil {
		return model.Invalidf("key", "%v", err)
	}
	o.KeyCheck, o.secrets.Key, o.secrets.Key2 = key.CheckValue(), hex.EncodeToString(raw[:want/2]), hex.EncodeToString(raw[want/2:])
	if o.KeyStorage == npidv1.KeyStorage_KEY_STORAGE_WRAPPED {
		s.seal(o, old)
	}
	return requireRef(o)
}

func encryptionOf(cipher *object) (*npidv1.Encryption, error) {
	if cipher.secrets.Key == "" {
		return nil, model.Errorf(model.FailedPrecondition, "the key of %s is not stored, or cannot be read; create it again with the same key", cipher.name)
	}
	return &npidv1.Encryption{Key: &npidv1.Key{Key: cipher.secrets.Key, Key2: cipher.secrets.Key2}, Layout: cipher.Layout, KeyStorage: cipher.KeyStorage}, nil
}

func admitQoS(_ *Service, o, _ *object) error {
	limits := o.message.(*pb.QosVolume).Limits
	if limits == nil {
		return model.Invalidf("limits", "is required")
	}
	if err := checkLimits("limits.min", limits.Min, "limits.max", limits.Max); err != nil {
		return err
	}
	return requireRef(o)
}

func checkLimits(minField string, least *pb.QosLimit, maxField string, most *pb.QosLimit) error {
	if proto.Size(least) > 0 {
		return unimplemented(minField, "npid guarantees no minimum rate")
	}
	for _, rate := range []int64{
		most.GetRdIopsKiops(), most.GetWrIopsKiops(), most.GetRwIopsKiops(), most.GetRdBandwidthMbs(), most.GetWrBandwidthMbs(), most.GetRwBandwidthMbs(),
	} {
		if rate < 0 || rate > math.MaxInt32 {
			return model.Invalidf(maxField, "want rates from 0, which is no limit, to %d", math.MaxInt32)
		}
	}
	return nil
}

// limitsOf sets all six limits, so that it removes those which l lacks.
func limitsOf(l *pb.QosLimit) *npidv1.Limits {
	return &npidv1.Limits{
		ReadIops: new(uint64(l.GetRdIopsKiops()) * kilo), ReadBytesPerSecond: new(uint64(l.GetRdBandwidthMbs()) * mega),
		WriteIops: new(uint64(l.GetWrIopsKiops()) * kilo), WriteBytesPerSecond: new(uint64(l.GetWrBandwidthMbs()) * mega),
		TotalIops: new(uint64(l.GetRwIopsKiops()) * kilo), TotalBytesPerSecond: new(uint64(l.GetRwBandwidthMbs()) * mega),
	}
}

func (p *plan) volumeLimits(export string) *npidv1.Limits {
	if o := p.layer(p.limits, export); o != nil {
		return limitsOf(o.message.(*pb.QosVolume).Limits.Max)
	}
	return limitsOf(nil)
}
