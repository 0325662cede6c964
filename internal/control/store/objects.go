package store

import (
	"bytes"
	"encoding/json"

	"go.etcd.io/bbolt"
)

// Objects have a bucket and a digest of their own, both made with the first one. The first release looks at neither,
// so it still reads the file, and leaves them as they are.
const (
	objectsBucket    = "objects"
	objectsDigestKey = "objects_digest"
)

// Object is a record that an API keeps for itself, beside the devices and volumes.
type Object struct {
	Name  string          `json:"name"`
	Value json.RawMessage `json:"value"` // holds no secret
	// Sealed is from [Store.Seal], with Name as the id.
	Sealed []byte `json:"sealed,omitempty"`
}

// PutObject adds or replaces an object.
func PutObject(o Object) Change {
	text, err := json.Marshal(o)
	if err != nil {
		panic(err) // Value is not JSON.
	}
	return Change{objectsBucket, o.Name, text}
}

// DeleteObject removes an object.
func DeleteObject(name string) Change { return Change{bucket: objectsBucket, key: name} }

func (s *State) addObject(text []byte) error {
	var o Object
	err := json.Unmarshal(text, &o)
	s.Objects = append(s.Objects, o)
	return err
}

func (s *State) loadObjects(tx *bbolt.Tx) error {
	stored := tx.Bucket([]byte(metaBucket)).Get([]byte(objectsDigestKey))
	if stored == nil && tx.Bucket([]byte(objectsBucket)) == nil {
		return nil
	}
	var sum digest
	if err := each(tx, objectsBucket, &sum, s.addObject); err != nil {
		return damaged(err)
	}
	if !bytes.Equal(sum[:], stored) {
		return damaged("its objects do not match their digest")
	}
	return nil
}

func applyToObjects(tx *bbolt.Tx, change Change) error {
	bucket, err := tx.CreateBucketIfNotExists([]byte(objectsBucket))
	if err != nil {
		return err
	}
	meta := tx.Bucket([]byte(metaBucket))
	var sum digest
	copy(sum[:], meta.Get([]byte(objectsDigestKey)))
	if err := change.apply(bucket, &sum); err != nil {
		return err
	}
	return meta.Put([]byte(objectsDigestKey), sum[:])
}

// sealedRecord is a volume or an object, as a change of master key sees it.
type sealedRecord struct {
	id     string
	sealed *[]byte
	put    func() Change
}

func (s *State) sealedRecords() (all []sealedRecord) {
	for i := range s.Volumes {
		v := &s.Volumes[i]
		all = append(all, sealedRecord{v.Spec.GetId(), &v.Sealed, func() Change { return PutVolume(*v) }})
	}
	for i := range s.Objects {
		o := &s.Objects[i]
		all = append(all, sealedRecord{o.Name, &o.Sealed, func() Change { return PutObject(*o) }})
	}
	return all
}
