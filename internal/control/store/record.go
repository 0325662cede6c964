package store

import (
	"encoding/json"
	"time"

	"github.com/google/uuid"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto/luks"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Device is what is kept of a device.
type Device struct {
	Name   string             `json:"name"`
	Spec   *npidv1.DeviceSpec `json:"-"`
	NQN    string             `json:"nqn"`
	Serial string             `json:"serial"`
	Limits Limits             `json:"limits,omitzero"`

	Labels map[string]string `json:"labels,omitempty"`

	// Model is the model number that hosts see, if it is not the usual one.
	Model string `json:"model,omitempty"`
	// ControllerID is likewise for the CNTLID of a device on PCIe.
	ControllerID uint16 `json:"controller_id,omitempty"`
	// Origin names the [Object] that it was made for, if any.
	Origin string `json:"origin,omitempty"`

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

	Labels map[string]string `json:"labels,omitempty"`
	// SecretFiles is where the caller says that each secret came from, by the path of its field.
	SecretFiles map[string]string `json:"secret_files,omitempty"`

	KeyBits  int          `json:"key_bits,omitempty"`
	KeyCheck string       `json:"key_check,omitempty"`
	LUKS     *luks.Layout `json:"luks,omitempty"`
	Job      *Job         `json:"job,omitempty"`
	// Sealed is from [Store.Seal].
	Sealed []byte `json:"sealed,omitempty"`

	Shown Identifiers `json:"shown,omitzero"`
	// Origin names the [Object] that it was attached for, if any.
	Origin string `json:"origin,omitempty"`

	// HostID is what the target of a shared volume knows its device by.
	HostID uuid.UUID `json:"host_id,omitzero"`

	// Held is set for a volume that waits for the operator before it connects.
	Held bool `json:"held,omitempty"`

	// Detaching is set for a volume that its host has lost, but whose writes may yet land.
	Detaching bool `json:"detaching,omitempty"`
}

// Identifiers are those that an NVMe host sees in place of a volume's id. Each may be zero.
type Identifiers struct {
	UUID  uuid.UUID `json:"uuid,omitzero"`
	NGUID uuid.UUID `json:"nguid,omitzero"`
	EUI64 [8]byte   `json:"eui64,omitzero"`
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
	// LaterPCIe has the fields of a PcieSpec that the first release would refuse in Spec.
	LaterPCIe json.RawMessage `json:"later_pcie,omitempty"`
	// KeyRef is outside Spec too. To the first release, the volume is then one whose key is not stored.
	KeyRef string `json:"key_ref,omitempty"`
}

// lastReleasedPCIeField is the highest field number that the first release knows in a PcieSpec.
const lastReleasedPCIeField = 5

func encode(fields any, spec proto.Message) []byte {
	whole := envelope{Fields: fields}
	if device, ok := spec.(*npidv1.DeviceSpec); ok && device.GetPcie() != nil {
		device = proto.CloneOf(device)
		pcie, later := device.GetPcie().ProtoReflect(), new(npidv1.PcieSpec)
		for field, value := range pcie.Range {
			if field.Number() > lastReleasedPCIeField {
				later.ProtoReflect().Set(field, value)
				pcie.Clear(field)
			}
		}
		if spec = device; proto.Size(later) > 0 {
			whole.LaterPCIe = encodeMessage(later)
		}
	}
	if volume, ok := spec.(*npidv1.VolumeSpec); ok && volume.GetEncryption().GetKeyRef() != "" {
		volume = proto.CloneOf(volume)
		spec, whole.KeyRef, volume.Encryption.KeyRef = volume, volume.Encryption.KeyRef, ""
	}
	whole.Spec = encodeMessage(spec)
	if volume, ok := fields.(*Volume); ok && volume.Held && !volume.Detaching {
		whole.Spec = markHeld(whole.Spec, true)
	}
	text, err := json.Marshal(whole)
	if err != nil {
		panic(err)
	}
	return text
}

// markHeld adds or removes a field that makes the first release refuse a spec. It would give a held volume to its host.
func markHeld(spec json.RawMessage, held bool) json.RawMessage {
	var fields map[string]json.RawMessage
	if json.Unmarshal(spec, &fields) != nil || fields == nil {
		return spec // The spec's parser refuses it.
	}
	if delete(fields, "held"); held {
		fields["held"] = json.RawMessage("true")
	}
	text, _ := json.Marshal(fields) // Each value is valid.
	return text
}

func encodeMessage(message proto.Message) []byte {
	text, err := protojson.Marshal(message)
	if err != nil {
		panic(err) // Only invalid UTF-8 fails, and gRPC lets none in.
	}
	return text
}

func decode(text []byte, fields any, spec proto.Message) error {
	whole := envelope{Fields: fields}
	if err := json.Unmarshal(text, &whole); err != nil {
		return err
	}
	if volume, ok := fields.(*Volume); ok && volume.Held {
		whole.Spec = markHeld(whole.Spec, false)
	}
	if err := protojson.Unmarshal(whole.Spec, spec); err != nil {
		return err
	}
	if volume, ok := spec.(*npidv1.VolumeSpec); ok && volume.Encryption != nil {
		volume.Encryption.KeyRef = whole.KeyRef
	}
	if device, ok := spec.(*npidv1.DeviceSpec); ok && device.GetPcie() != nil && whole.LaterPCIe != nil {
		later := new(npidv1.PcieSpec)
		if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(whole.LaterPCIe, later); err != nil {
			return err
		}
		proto.Merge(device.GetPcie(), later)
	}
	return nil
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
