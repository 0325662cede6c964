package fleet

import (
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// fileSuffix turns the name of a secret's field into the key that names its file.
const fileSuffix = "_file"

var (
	// actionNames are the fields that do something once. A file is applied many times, so it cannot hold them.
	actionNames = []protoreflect.Name{"format", "resume_rekey", "take_over", "incoming"}
	// uncomparedNames are those that matter only to an attach, and that the daemon does not give back as they were sent.
	uncomparedNames = []protoreflect.Name{"key_check", "sector_bytes", "random_passphrase"}
	// defaultedNames are those whose zero leaves the choice to the daemon, beside enumerations and optional fields.
	defaultedNames = []protoreflect.Name{"hostnqn", "subnqn", "max_queues"}
)

func isAction(field protoreflect.FieldDescriptor) bool {
	return slices.Contains(actionNames, field.Name())
}

// isSecret takes the two halves of an AES-XTS key as one secret, since they share a file.
func isSecret(field protoreflect.FieldDescriptor) bool {
	options, _ := field.Options().(*descriptorpb.FieldOptions)
	return options.GetDebugRedact() || field.Message() == new(npidv1.Key).ProtoReflect().Descriptor()
}

func fieldsOf(message protoreflect.MessageDescriptor) (all []protoreflect.FieldDescriptor) {
	for i := range message.Fields().Len() {
		all = append(all, message.Fields().Get(i))
	}
	return all
}

// isNested reports whether a field is one message, with keys of its own in a file.
func isNested(field protoreflect.FieldDescriptor) bool {
	return field.Message() != nil && !field.IsList() && !field.IsMap() && !isSecret(field)
}

// leaves calls visit for each field that is not nested.
func leaves(message protoreflect.MessageDescriptor, parent string, visit func(path string, field protoreflect.FieldDescriptor)) {
	for _, field := range fieldsOf(message) {
		if path := join(parent, string(field.Name())); isNested(field) {
			leaves(field.Message(), path, visit)
		} else {
			visit(path, field)
		}
	}
}

// Actions returns the paths of a volume's one-time actions, by the names of their flags.
func Actions() map[string]string {
	paths := map[string]string{}
	leaves(new(npidv1.VolumeSpec).ProtoReflect().Descriptor(), "", func(path string, field protoreflect.FieldDescriptor) {
		if isAction(field) {
			paths[flagOf(field)] = path
		}
	})
	return paths
}

func flagOf(field protoreflect.FieldDescriptor) string {
	return strings.ReplaceAll(string(field.Name()), "_", "-")
}

// locate returns the field at a path that exists, and the message that holds it. If that is absent, it is not valid.
func locate(root proto.Message, path string) (protoreflect.Message, protoreflect.FieldDescriptor) {
	holder := root.ProtoReflect()
	for {
		name, rest, nested := strings.Cut(path, ".")
		field := holder.Descriptor().Fields().ByName(protoreflect.Name(name))
		if !nested {
			return holder, field
		}
		holder, path = holder.Get(field).Message(), rest
	}
}

// enumWords lists an enumeration's values as npictl's flags spell them. The first is "unspecified".
func enumWords(enum protoreflect.EnumDescriptor) (words []string) {
	values := enum.Values()
	prefix := strings.TrimSuffix(string(values.Get(0).Name()), "UNSPECIFIED")
	for i := range values.Len() {
		words = append(words, asWord(strings.TrimPrefix(string(values.Get(i).Name()), prefix)))
	}
	return words
}

func asWord(text string) string { return strings.ReplaceAll(strings.ToLower(text), "_", "-") }

// differences lists the paths at which have is not what was asked for.
func differences(asked, have protoreflect.Message, parent string) (paths []string) {
	for _, field := range fieldsOf(asked.Descriptor()) {
		path, given := join(parent, string(field.Name())), asked.Has(field)
		switch {
		case isSecret(field), isAction(field), slices.Contains(uncomparedNames, field.Name()):
		case isNested(field) && given == have.Has(field):
			paths = append(paths, differences(asked.Get(field).Message(), have.Get(field).Message(), path)...)
		case isNested(field):
			paths = append(paths, path)
		case field.IsList():
			if !slices.Equal(asSet(asked.Get(field).List()), asSet(have.Get(field).List())) {
				paths = append(paths, path)
			}
		case !given && (field.HasPresence() || field.Enum() != nil || slices.Contains(defaultedNames, field.Name())):
		case !asked.Get(field).Equal(have.Get(field)) || given != have.Has(field):
			paths = append(paths, path)
		}
	}
	return paths
}

func asSet(list protoreflect.List) (items []string) {
	for i := range list.Len() {
		items = append(items, list.Get(i).String())
	}
	slices.Sort(items)
	return slices.Compact(items)
}
