package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/uuid"
	"go.etcd.io/bbolt"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// ErrOtherState means that a folder does not hold the state that the last process ran on.
var ErrOtherState = errors.New("it does not hold the state of the devices in use")

// Image is a copy of the whole store, for the next process to use if the disk
// fails it. It includes the master key, so it must never be written to a disk.
type Image struct {
	Format    int                        `json:"format"`
	Serial    uint64                     `json:"serial"`
	HostID    uuid.UUID                  `json:"host_id"`
	MasterKey []byte                     `json:"master_key"`
	Devices   map[string]json.RawMessage `json:"devices"`
	Volumes   map[string]json.RawMessage `json:"volumes"`
	Objects   map[string]json.RawMessage `json:"objects,omitempty"`
}

// ParseImage reads what [Store.Mirror] gave out.
func ParseImage(text []byte) (*Image, error) {
	image := new(Image)
	if err := json.Unmarshal(text, image); err != nil {
		return nil, err
	}
	if image.Format > FormatVersion {
		return nil, ErrNewer
	}
	return image, nil
}

// Mirror calls keep with an image now, and after each commit, before that
// returns. The text is nil if no image could be made. A nil keep ends the calls.
func (s *Store) Mirror(keep func(text []byte)) {
	s.committing.Lock()
	defer s.committing.Unlock()
	if s.db != nil {
		s.keep = keep
		s.mirror()
	}
}

func (s *Store) mirror() {
	if s.keep == nil {
		return
	}
	var text []byte
	defer func() { s.keep(text); clear(text) }() // even after a panic, since an outdated image must not stay
	_ = s.db.View(func(tx *bbolt.Tx) (err error) {
		meta := tx.Bucket([]byte(metaBucket))
		image := Image{
			Format: FormatVersion, Serial: meta.Sequence(), MasterKey: s.master.raw,
			Devices: records(tx, devicesBucket), Volumes: records(tx, volumesBucket), Objects: records(tx, objectsBucket),
		}
		if image.HostID, err = uuid.ParseBytes(meta.Get([]byte(hostKey))); err == nil {
			text, err = json.Marshal(image)
		}
		return err
	})
}

func records(tx *bbolt.Tx, bucket string) map[string]json.RawMessage {
	all := map[string]json.RawMessage{}
	if tx.Bucket([]byte(bucket)) == nil {
		return all
	}
	cursor := tx.Bucket([]byte(bucket)).Cursor()
	for key, value := cursor.First(); key != nil; key, value = cursor.Next() {
		all[string(key)] = value
	}
	return all
}

// Resume is [Open] for a folder that must hold this image's state, or a later one.
// If a folder that has been used lacks only its state file, that is written from the image.
func (i *Image) Resume(dir string, keys Keys) (*Store, *State, error) {
	if IsUnused(dir) {
		return nil, nil, fmt.Errorf("state folder %s: %w", dir, ErrOtherState)
	}
	return open(dir, keys, i)
}

// IsUnused reports whether no daemon has kept its state in dir.
func IsUnused(dir string) bool {
	return isMissing(filepath.Join(dir, FileName)) && isMissing(filepath.Join(dir, LockName))
}

func isMissing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// fill makes a new file the same as the one that the image was taken from.
func (i *Image) fill(tx *bbolt.Tx) error {
	if err := initialize(tx, i.HostID); err != nil {
		return err
	}
	var all group
	for bucket, records := range map[string]map[string]json.RawMessage{devicesBucket: i.Devices, volumesBucket: i.Volumes, objectsBucket: i.Objects} {
		for key, value := range records {
			all.changes = append(all.changes, Change{bucket, key, value})
		}
	}
	return errors.Join(all.apply(tx), tx.Bucket([]byte(metaBucket)).SetSequence(i.Serial))
}

// ReadOnly returns a store that has no file, and answers each commit with refusal.
func (i *Image) ReadOnly(refusal error) (*Store, *State, error) {
	master, err := newMasterKey(i.MasterKey)
	state := &State{HostID: i.HostID}
	for _, text := range i.Devices {
		d := Device{Spec: new(npidv1.DeviceSpec)}
		err = errors.Join(err, decode(text, &d, d.Spec))
		state.Devices = append(state.Devices, d)
	}
	for _, text := range i.Volumes {
		v := Volume{Spec: new(npidv1.VolumeSpec)}
		err = errors.Join(err, decode(text, &v, v.Spec))
		state.Volumes = append(state.Volumes, v)
	}
	for _, text := range i.Objects {
		err = errors.Join(err, state.addObject(text))
	}
	if err != nil {
		return nil, nil, fmt.Errorf("the copy of the state in memory: %w", err)
	}
	return &Store{master: master, refusal: refusal, abandoned: make(chan struct{})}, state, nil
}
