package opi

import (
	"slices"
	"strings"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/npid-project/npid/internal/control/model"
)

const pskField = "tcp.psk"

// updated lays the masked fields of given over an object. With no mask, those are the top-level fields that are set.
func (s *Service) updated(old *object, given proto.Message, mask []string) (*object, error) {
	if err := refuseUnknownFields(given); err != nil {
		return nil, err
	}
	if whole := slices.Equal(mask, []string{"*"}); whole || len(mask) == 0 {
		mask = topFields(given, func(field protoreflect.FieldDescriptor) bool { return whole || given.ProtoReflect().Has(field) })
	} else if _, err := fieldmaskpb.New(given, mask...); err != nil {
		return nil, model.Invalidf("update_mask", "%.200s", err)
	}
	merged := proto.Clone(old.message)
	copyFields(merged, given, mask)
	o, err := s.newObject(old.name, merged, old)
	if err != nil {
		return nil, err
	}
	// No reply has the PSK, so a resource that was read and sent back keeps it.
	if old.HasPSK && !o.HasPSK && !slices.Contains(mask, pskField) {
		o.HasPSK, o.secrets, o.sealed = true, old.secrets, old.sealed
	}
	// Likewise it has the NSID that the model chose.
	if m, ok := o.message.(*pb.NvmeNamespace); ok && nsidOf(old) == 0 && m.Spec.HostNsid == s.describe(old)[0].(*pb.NvmeNamespace).Spec.HostNsid {
		m.Spec.HostNsid = 0
	}
	if o.KeyCheck != old.KeyCheck {
		return nil, unimplemented("key", "another key would not decrypt the volume's data")
	}
	mutable, rest := kinds[collectionOf(old.name)].mutable, proto.Clone(old.message)
	if copyFields(rest, o.message, mutable); !proto.Equal(rest, o.message) {
		return nil, unimplemented("update_mask", "of %s, an update can change only these fields: %v; delete it to change others", old.name, mutable)
	}
	return o, nil
}

func topFields(message proto.Message, wanted func(protoreflect.FieldDescriptor) bool) (names []string) {
	fields := message.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		if wanted(fields.Get(i)) {
			names = append(names, string(fields.Get(i).Name()))
		}
	}
	return names
}

// copyFields takes a valid mask. A field that from lacks is cleared.
func copyFields(to, from proto.Message, mask []string) {
	from = proto.Clone(from)
	for _, fieldPath := range mask {
		copyField(to.ProtoReflect(), from.ProtoReflect(), fieldPath)
	}
}

func copyField(to, from protoreflect.Message, fieldPath string) {
	name, rest, nested := strings.Cut(fieldPath, ".")
	switch field := to.Descriptor().Fields().ByName(protoreflect.Name(name)); {
	case nested && (from.Has(field) || to.Has(field)):
		copyField(to.Mutable(field).Message(), from.Get(field).Message(), rest)
	case from.Has(field):
		to.Set(field, from.Get(field))
	default:
		to.Clear(field)
	}
}

// refuseUnknownFields catches a client of another revision of the API, whose settings would be lost.
func refuseUnknownFields(message proto.Message) error {
	return protorange.Range(message.ProtoReflect(), func(at protopath.Values) error {
		if m, ok := at.Index(-1).Value.Interface().(protoreflect.Message); ok && len(m.GetUnknown()) > 0 {
			return unimplemented(string(m.Descriptor().Name()), "it has a field from another revision of the API")
		}
		return nil
	})
}
