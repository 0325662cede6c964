package opi

import (
	"encoding/json"
	"errors"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/model"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// The collections, as they stand in resources' names.
const (
	subsystems       = "nvmeSubsystems"
	controllers      = "nvmeControllers"
	namespaces       = "nvmeNamespaces"
	virtioBlks       = "virtioBlks"
	remotes          = "nvmeRemoteControllers"
	paths            = "nvmePaths"
	remoteNamespaces = "nvmeRemoteNamespaces"
	encryptedVolumes = "encryptedVolumes"
	qosVolumes       = "qosVolumes"
)

const maxObjects = 16384

var (
	parentCollections = map[string]string{controllers: subsystems, namespaces: subsystems, paths: remotes, remoteNamespaces: remotes}
	validID           = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)
)

// kind is what differs between the kinds of resource.
type kind struct {
	blank   proto.Message
	mutable []string // the fields that an update may change
	// admit checks a resource by itself, and moves its secrets out of its message. old is nil for a new one.
	admit func(s *Service, o, old *object) error
}

var kinds = map[string]kind{
	subsystems: subsystemKind, controllers: controllerKind, namespaces: namespaceKind, virtioBlks: virtioKind,
	remotes: remoteKind, paths: pathKind, encryptedVolumes: encryptedKind, qosVolumes: qosKind,
}

// object is one resource. It does not change once it is in a plan.
type object struct {
	name    string
	message proto.Message // without secrets or status
	record
	secrets store.Secrets // empty if they were not stored, or cannot be unsealed
	sealed  []byte
}

// record is the stored form of an object.
type record struct {
	Resource json.RawMessage `json:"resource"`
	Pin      *pin            `json:"volume,omitempty"`
	HasPSK   bool            `json:"has_psk,omitempty"`

	// An encrypted volume keeps the settings that it was made under.
	KeyCheck   string             `json:"key_check,omitempty"`
	KeyStorage npidv1.KeyStorage  `json:"key_storage,omitempty"`
	Layout     npidv1.TweakLayout `json:"layout,omitempty"`

	// Unsettled marks a change that has not ended, and lists the owners that it may have touched.
	Unsettled []string `json:"unsettled,omitempty"`
	// Deleting is set if the object goes once they are settled. Until then it counts as absent from the plan.
	Deleting bool `json:"deleting,omitempty"`
}

// objects is by name.
type objects map[string]*object

// in lists a collection in order of name. The parent of a top-level one is empty.
func (all objects) in(parent, collection string) (members []*object) {
	prefix := path.Join(parent, collection)
	for name, o := range all {
		if id, ok := strings.CutPrefix(name, prefix); ok && strings.LastIndexByte(id, '/') == 0 {
			members = append(members, o)
		}
	}
	slices.SortFunc(members, func(a, b *object) int { return strings.Compare(a.name, b.name) })
	return members
}

func (all objects) names() []string { return slices.Sorted(maps.Keys(all)) }

func (all objects) find(field, name, collection string) (*object, error) {
	if err := checkName(field, name, collection); err != nil {
		return nil, err
	}
	if all[name] == nil {
		return nil, model.Errorf(model.NotFound, "there is no %s", name)
	}
	return all[name], nil
}

func collectionOf(name string) string { return path.Base(path.Dir(name)) }

// rootOf returns a resource's parent, or its own name if it has none.
func rootOf(name string) string {
	if parentCollections[collectionOf(name)] == "" {
		return name
	}
	return path.Dir(path.Dir(name))
}

func checkName(field, name, collection string) error {
	form := collection + "/ID"
	if parent := parentCollections[collection]; parent != "" {
		form = parent + "/ID/" + form
	}
	if !slices.EqualFunc(strings.Split(name, "/"), strings.Split(form, "/"), func(have, want string) bool {
		return have == want || want == "ID" && validID.MatchString(have)
	}) {
		return model.Invalidf(field, "want %s, where an ID is up to 63 letters, digits, dots, dashes and underscores", form)
	}
	return nil
}

func (o *object) encode() store.Object {
	stored := o.record
	stored.Resource, _ = protojson.Marshal(o.message) // gRPC lets in nothing that fails.
	value, _ := json.Marshal(stored)
	return store.Object{Name: o.name, Value: value, Sealed: o.sealed}
}

func (s *Service) decode(stored store.Object) (*object, error) {
	k, known := kinds[collectionOf(stored.Name)]
	if !known {
		return nil, errors.New("its kind is unknown")
	}
	o := &object{name: stored.Name, message: proto.Clone(k.blank), sealed: stored.Sealed}
	o.secrets, _ = s.store.Unseal(o.name, o.sealed) // Under keys.lock_unreadable they are missing, and whatever needs them says so.
	if err := json.Unmarshal(stored.Value, &o.record); err != nil {
		return nil, err
	}
	return o, protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(o.Resource, o.message)
}
