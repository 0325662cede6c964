package store

import (
	"encoding/json"
	"time"

	"github.com/google/uuid"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev/remote"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Device is what is kept of a device.
type Device struct {
	Name   string             `json:"name"`
	Spec   *npidv1.DeviceSpec `json:"-"`
	NQN    string             `json:"nqn"`
	Serial string             `json:"serial"`
	Limits Limits             `json:"limits,omitzero"`

	// Quarantined is by namespace id.
	Quarantined map[uint32]Quarantine `json:"vacated,omitempty"`
}

// Quarantine names the last volume to leave a namespace id while a host was there.
type Quarantine struct {
	ID uuid.UUID `json:"id"`
	At time.Time `json:"at"`
}

// Volume is what is kept of a volume.
type Volume struct {
	// Spec holds no key or secret.
	Spec   *npidv1.VolumeSpec `json:"-"`
	Device string             `json:"device"`
	NSID   uint32             `json:"nsid"`
	Remote remote.Identity    `json:"remote"`
	Limits Limits             `json:"limits,omitzero"`

	// Disabled is the addresses of paths that are not to be connected. It is outside Spec, where the first release
	// would refuse a field that it does not know.
	Disabled []string `json:"disabled_paths,omitempty"`

	KeyBits  int    `json:"key_bits,omitempty"`
	KeyCheck string `json:"key_check,omitempty"`
	// Sealed is from [Store.Seal].
	Sealed []byte `json:"sealed,omitempty"`

	// Detaching is set for a volume that its host has lost, but whose writes may yet land.
	Detaching bool `json:"detaching,omitempty"`
}

// Limits are rates per second. Zero is no limit.
type Limits struct {
	ReadIOPS   uint64 `json:"read_iops,omitempty"`
	WriteIOPS  uint64 `json:"write_iops,omitempty"`
	TotalIOPS  uint64 `json:"total_iops,omitempty"`
	ReadBytes  uint64 `json:"read_bytes,omitempty"`
	WriteBytes uint64 `json:"write_bytes,omitempty"`
	TotalBytes uint64 `json:"total_bytes,omitempty"`
}

// envelope joins a record's own fields to its spec, which is in protobuf's JSON form.
type envelope struct {
	Spec   json.RawMessage `json:"spec"`
	Fields any             `json:"fields"`
}

func encode(fields any, spec proto.Message) []byte {
	specText, err := protojson.Marshal(spec)
	if err != nil {
		panic(err) // Only invalid UTF-8 fails, and gRPC lets none in.
	}
	text, err := json.Marshal(envelope{specText, fields})
	if err != nil {
		panic(err)
	}
	return text
}

func decode(text []byte, fields any, spec proto.Message) error {
	whole := envelope{Fields: fields}
	if err := json.Unmarshal(text, &whole); err != nil {
		return err
	}
	return protojson.Unmarshal(whole.Spec, spec)
}

// Change is one edit, for [Store.Commit].
type Change struct {
	bucket, key string
	value       []byte // nil deletes
}

// PutDevice adds or replaces a device.
func PutDevice(d Device) Change { return Change{devicesBucket, d.Name, encode(&d, d.Spec)} }

// DeleteDevice removes a device.
func DeleteDevice(name string) Change { return Change{bucket: devicesBucket, key: name} }

// PutVolume adds or replaces a volume.
func PutVolume(v Volume) Change { return Change{volumesBucket, v.Spec.GetId(), encode(&v, v.Spec)} }

// DeleteVolume removes a volume.
func DeleteVolume(id string) Change { return Change{bucket: volumesBucket, key: id} }
