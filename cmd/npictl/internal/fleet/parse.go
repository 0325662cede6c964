package fleet

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/npid-project/npid/internal/yamlhint"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	// MaxFileBytes is the size of the largest file that is read.
	MaxFileBytes = 16 << 20
	// maxValues bounds what aliases expand to.
	maxValues = 1 << 20
)

// parser keeps the first mistake, and reads nothing after it.
type parser struct {
	err    error
	values int

	lines       map[string]int    // of the entry being read
	secretFiles map[string]string // likewise
}

// Parse reads a file. It checks its form, and leaves the values to the daemon.
func Parse(text []byte) ([]*Device, error) {
	var document, second yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return nil, errors.New("the file is empty; for no devices, write `devices: []`")
	} else if err != nil {
		return nil, syntaxError(text, err)
	}
	if err := decoder.Decode(&second); err == nil && !isNull(second.Content[0]) {
		return nil, &Mistake{second.Line, "a second YAML document starts here, and only one is read"}
	} else if err != nil && !errors.Is(err, io.EOF) {
		return nil, syntaxError(text, err)
	}
	p := &parser{lines: map[string]int{}}
	root := document.Content[0]
	keys := p.mapping(root, "")
	list := take(keys, "devices")
	p.refuseRest(keys, "", []string{"devices"})
	if list == nil || isNull(list) { // A file that was cut short must not prune everything.
		p.failf(root.Line, "there are no devices; if that is meant, write `devices: []`")
	}
	var devices []*Device
	for _, node := range p.sequence(list, "devices") {
		devices = append(devices, p.device(node))
	}
	return devices, p.err
}

func syntaxError(text []byte, err error) error {
	if line, cause, found := yamlhint.Find(text); found {
		return &Mistake{line, cause}
	}
	return err
}

func (p *parser) failf(line int, format string, arguments ...any) {
	if p.err == nil {
		p.err = &Mistake{line, fmt.Sprintf(format, arguments...)}
	}
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

func take(keys map[string]*yaml.Node, name string) *yaml.Node {
	node := keys[name]
	delete(keys, name)
	return node
}

// open follows an alias. It returns nil if there is nothing to read, or if the node is of another kind.
func (p *parser) open(node *yaml.Node, kind yaml.Kind, path, want string) *yaml.Node {
	if node == nil || p.err != nil {
		return nil
	}
	line := node.Line
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	switch p.values += 1 + len(node.Content); {
	case p.values > maxValues:
		p.failf(line, "the file has more than %d values", maxValues)
	case isNull(node) && kind != yaml.ScalarNode:
	case node.Kind != kind || isNull(node):
		p.failf(line, "%s", strings.TrimPrefix(path+": want "+want, ": "))
	default:
		return node
	}
	return nil
}

func (p *parser) mapping(node *yaml.Node, path string) map[string]*yaml.Node {
	keys := map[string]*yaml.Node{}
	if node = p.open(node, yaml.MappingNode, path, "keys with values, as in `key: value`"); node == nil {
		return keys
	}
	var merged map[string]yaml.Node // The library merges "<<", and refuses a key that is given twice.
	if err := node.Decode(&merged); err != nil {
		p.err = err
		return keys
	}
	for name, value := range merged {
		keys[name], p.lines[join(path, name)] = &value, value.Line
	}
	for pair := range slices.Chunk(node.Content, 2) {
		p.lines[join(path, pair[0].Value)] = pair[0].Line
	}
	return keys
}

func (p *parser) sequence(node *yaml.Node, path string) []*yaml.Node {
	if node = p.open(node, yaml.SequenceNode, path, "a list, as in [a, b], or with a dash before each item"); node == nil {
		return nil
	}
	return node.Content
}

// text is a scalar as it was typed, so that a serial number such as 007 keeps its zeroes.
func (p *parser) text(node *yaml.Node, path string) string {
	if node = p.open(node, yaml.ScalarNode, path, "one value"); node == nil {
		return ""
	}
	return node.Value
}

func (p *parser) number(node *yaml.Node, path string, bits int) uint64 {
	if node == nil {
		return 0
	}
	n, err := strconv.ParseUint(p.text(node, path), 10, bits)
	if err != nil {
		p.failf(node.Line, "%s: want a whole number of up to %d bits, in digits alone", path, bits)
	}
	return n
}

func (p *parser) refuseRest(keys map[string]*yaml.Node, parent string, known []string) {
	for _, name := range slices.Sorted(maps.Keys(keys)) {
		p.failf(p.lines[join(parent, name)], "%.40q is not a key here; these are: %s", name, strings.Join(known, ", "))
	}
}

// entry starts a device or a volume, and returns the keys that are its own.
func (p *parser) entry(node *yaml.Node) (Entry, map[string]*yaml.Node) {
	e := Entry{Labels: map[string]string{}, Limits: new(npidv1.Limits), lines: map[string]int{"": node.Line}}
	p.lines, p.secretFiles = e.lines, map[string]string{}
	keys := p.mapping(node, "")
	for key, value := range p.mapping(take(keys, "labels"), "labels") {
		e.Labels[key] = p.text(value, "labels."+key)
	}
	p.message(p.mapping(take(keys, "limits"), "limits"), e.Limits.ProtoReflect(), "limits")
	return e, keys
}

func (p *parser) device(node *yaml.Node) *Device {
	entry, keys := p.entry(node)
	d := &Device{Entry: entry, Spec: new(npidv1.DeviceSpec), NQN: p.text(take(keys, "nqn"), "nqn"), Serial: p.text(take(keys, "serial"), "serial")}
	volumes := p.sequence(take(keys, "volumes"), "volumes")
	p.message(keys, d.Spec.ProtoReflect(), "", "nqn", "serial", "labels", "limits", "volumes")
	for _, node := range volumes {
		entry, keys := p.entry(node)
		v := &Volume{Entry: entry, Spec: new(npidv1.VolumeSpec), NSID: uint32(p.number(take(keys, "nsid"), "nsid", 32)), SecretFiles: p.secretFiles}
		p.message(keys, v.Spec.ProtoReflect(), "", "nsid", "labels", "limits")
		d.Volumes = append(d.Volumes, v)
	}
	return d
}

// message fills a message from keys. known lists those that the caller has taken.
func (p *parser) message(keys map[string]*yaml.Node, into protoreflect.Message, parent string, known ...string) {
	for _, field := range fieldsOf(into.Descriptor()) {
		name := string(field.Name())
		path, node := join(parent, name), take(keys, name)
		switch {
		case isSecret(field) && node != nil:
			p.failf(p.lines[path], "%s: this file holds no secrets; put it in a file of its own, and name that in %s", path, name+fileSuffix)
		case isSecret(field):
			known = append(known, name+fileSuffix)
			if node = take(keys, name+fileSuffix); node != nil {
				p.secretFiles[path], p.lines[path] = p.text(node, path+fileSuffix), node.Line
			}
		case isAction(field) && node != nil:
			p.failf(p.lines[path], "%s: this is done once, so no file can ask for it; give apply --%s VOLUME", path, flagOf(field))
		case !isAction(field):
			if known = append(known, name); node != nil {
				p.field(node, into, field, path)
			}
		}
	}
	p.refuseRest(keys, parent, known)
}

func (p *parser) field(node *yaml.Node, into protoreflect.Message, field protoreflect.FieldDescriptor, path string) {
	if oneof := field.ContainingOneof(); oneof != nil && into.WhichOneof(oneof) != nil {
		p.failf(p.lines[path], "%s cannot go with %s; is a dash missing?", field.Name(), into.WhichOneof(oneof).Name())
	}
	switch {
	case isNested(field): // Even an empty one counts, so that a bare "encryption:" never means plaintext.
		p.message(p.mapping(node, path), into.Mutable(field).Message(), path)
	case field.IsList():
		for _, item := range p.sequence(node, path) {
			if value := p.scalar(item, field, path); p.err == nil {
				into.Mutable(field).List().Append(value)
			}
		}
	default:
		if value := p.scalar(node, field, path); p.err == nil {
			into.Set(field, value)
		}
	}
}

func (p *parser) scalar(node *yaml.Node, field protoreflect.FieldDescriptor, path string) (value protoreflect.Value) {
	text := p.text(node, path)
	switch field.Kind() {
	case protoreflect.StringKind:
		return protoreflect.ValueOfString(text)
	case protoreflect.Uint32Kind:
		return protoreflect.ValueOfUint32(uint32(p.number(node, path, 32)))
	case protoreflect.Uint64Kind:
		return protoreflect.ValueOfUint64(p.number(node, path, 64))
	case protoreflect.BoolKind:
		var on bool
		if node.Decode(&on) != nil {
			p.failf(node.Line, "%s: want true or false", path)
		}
		return protoreflect.ValueOfBool(on)
	case protoreflect.EnumKind:
		words := enumWords(field.Enum())
		if at := slices.Index(words, asWord(text)); at >= 0 {
			return protoreflect.ValueOfEnum(field.Enum().Values().Get(at).Number())
		}
		p.failf(node.Line, "%s: want one of %s", path, strings.Join(words[1:], ", "))
	default:
		p.failf(node.Line, "%s cannot be set in a file", path)
	}
	return value
}
