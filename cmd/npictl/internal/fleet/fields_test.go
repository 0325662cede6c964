package fleet

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// sample is a value other than the zero, and text that YAML would take for a number.
func sample(t *testing.T, path string, field protoreflect.FieldDescriptor) protoreflect.Value {
	values := map[protoreflect.Kind]any{
		protoreflect.StringKind: "007", protoreflect.BoolKind: true, protoreflect.EnumKind: protoreflect.EnumNumber(1),
		protoreflect.Uint32Kind: uint32(1 << 31), protoreflect.Uint64Kind: uint64(1 << 63),
	}
	if values[field.Kind()] == nil {
		t.Fatalf("%s is of kind %s; teach parser.scalar and writer.scalar that kind", path, field.Kind())
	}
	return protoreflect.ValueOf(values[field.Kind()])
}

// holderOf makes the messages on the way to a field.
func holderOf(root proto.Message, path string) protoreflect.Message {
	holder, names := root.ProtoReflect(), strings.Split(path, ".")
	for _, name := range names[:len(names)-1] {
		holder = holder.Mutable(holder.Descriptor().Fields().ByName(protoreflect.Name(name))).Message()
	}
	return holder
}

func TestEveryFieldSurvivesExportAndIsCompared(t *testing.T) {
	for _, kind := range []proto.Message{new(npidv1.DeviceSpec), new(npidv1.VolumeSpec), new(npidv1.Limits)} {
		leaves(kind.ProtoReflect().Descriptor(), "", func(path string, field protoreflect.FieldDescriptor) {
			if isAction(field) {
				return
			}
			v := &npidv1.Volume{Spec: new(npidv1.VolumeSpec), Limits: new(npidv1.Limits), SecretFiles: map[string]string{}, KeyCheck: "007"}
			d := &npidv1.Device{Name: "d", Spec: new(npidv1.DeviceSpec)}
			root := map[protoreflect.Name]proto.Message{"DeviceSpec": d.Spec, "VolumeSpec": v.Spec, "Limits": v.Limits}[kind.ProtoReflect().Descriptor().Name()]
			holder := holderOf(root, path)
			before := proto.Clone(root)
			switch {
			case isSecret(field):
				v.SecretFiles[path] = "/a/file"
			case field.IsList():
				holder.Mutable(field).List().Append(sample(t, path, field))
			default:
				holder.Set(field, sample(t, path, field))
			}
			if found := differences(root.ProtoReflect(), before.ProtoReflect(), ""); !slices.Equal(found, []string{path}) &&
				!isSecret(field) && !slices.Contains(uncomparedNames, field.Name()) {
				t.Errorf("apply would see a change of %s as %v", path, found)
			}

			exported, _ := Export(Present{Devices: []*npidv1.Device{d}, Volumes: map[string][]*npidv1.Volume{"d": {v}}})
			text, err := Marshal(exported)
			if err != nil {
				t.Fatal(err)
			}
			file, err := Parse(text)
			if err != nil {
				t.Fatalf("%s: %v in\n%s", path, err, text)
			}
			got := file[0].Volumes[0]
			pin(v.Spec, v)
			if !proto.Equal(file[0].Spec, d.Spec) || !proto.Equal(got.Spec, v.Spec) || !proto.Equal(got.Limits, v.Limits) || !maps.Equal(got.SecretFiles, v.SecretFiles) {
				t.Errorf("%s does not survive:\n%s", path, text)
			}
		})
	}
}

// A field that replies leave out would differ on every run, and might be an action that must not be repeated.
func TestFieldsOnlyInRequestsAreKnown(t *testing.T) {
	marked := regexp.MustCompile(`(?i)//.*only in requests.*\n(?:\s*//.*\n)*.* (\w+) = \d+`)
	sources, _ := filepath.Glob("../../../../proto/npid/v1/*.proto")
	var names []protoreflect.Name
	for _, source := range sources {
		text, err := os.ReadFile(source)
		if err != nil {
			t.Fatal(err)
		}
		for _, match := range marked.FindAllSubmatch(text, -1) {
			names = append(names, protoreflect.Name(match[1]))
		}
	}
	if !slices.Contains(names, "format") {
		t.Fatalf("found only %v", names)
	}
	for _, spec := range []proto.Message{new(npidv1.DeviceSpec), new(npidv1.VolumeSpec)} {
		leaves(spec.ProtoReflect().Descriptor(), "", func(path string, field protoreflect.FieldDescriptor) {
			if slices.Contains(names, field.Name()) && !isSecret(field) && !isAction(field) && !slices.Contains(uncomparedNames, field.Name()) {
				t.Errorf("%s is only in requests; add it to actionNames or uncomparedNames", path)
			}
		})
	}
}

// Reflection reaches only the specs, so a field beside one needs code.
func TestFieldsBesideTheSpecsAreKnown(t *testing.T) {
	for request, known := range map[proto.Message]string{
		new(npidv1.CreateDeviceRequest): "spec volume nqn serial labels",
		new(npidv1.AttachVolumeRequest): "device volume nsid labels secret_files",
	} {
		for _, field := range fieldsOf(request.ProtoReflect().Descriptor()) {
			if !slices.Contains(strings.Fields(known), string(field.Name())) {
				t.Errorf("export and apply do not carry %s", field.FullName())
			}
		}
	}
}

func TestExportRefusesFieldsOfANewerDaemon(t *testing.T) {
	spec := new(npidv1.DeviceSpec)
	spec.ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 1})
	if _, err := Marshal([]*Device{{Spec: spec}}); err == nil {
		t.Error("an unknown setting was dropped")
	}
}
