package store

import npidv1 "github.com/npid-project/npid/proto/npid/v1"

// Job is what is kept of a rekey or a move. Neither's progress is here: a rekey's is in the volume's header, and a
// move's in the descriptor store.
type Job struct {
	BytesPerSecond uint64 `json:"bytes_per_second,omitempty"`
	Paused         bool   `json:"paused,omitempty"`

	// NextKeyCheck is set for a rekey.
	NextKeyCheck string `json:"next_key_check,omitempty"`

	// Destination is set for a move. It is the record that the volume will have, less its place and its secrets.
	Destination *Destination `json:"destination,omitempty"`
	Fill        bool         `json:"fill,omitempty"`
}

// Destination is a Volume that can be a field of another record.
type Destination struct{ Volume Volume }

// MarshalJSON includes the spec.
func (d *Destination) MarshalJSON() ([]byte, error) { return PutVolume(d.Volume).value, nil }

// UnmarshalJSON undoes MarshalJSON.
func (d *Destination) UnmarshalJSON(text []byte) error {
	d.Volume.Spec = new(npidv1.VolumeSpec)
	return decode(text, &d.Volume, d.Volume.Spec)
}
