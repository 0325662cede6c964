package fleet

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// errNewer keeps an export from silently leaving a setting out.
var errNewer = errors.New("the daemon has settings that this npictl does not know; use the npictl of its release")

// writer remembers whether something could not be written.
type writer struct {
	err         error
	secretFiles map[string]string // of the volume being written
}

// Marshal writes a file that Parse reads back.
func Marshal(devices []*Device) ([]byte, error) {
	w, list := new(writer), &yaml.Node{Kind: yaml.SequenceNode}
	for _, d := range devices {
		node := w.message(d.Spec.ProtoReflect(), "")
		addText(node, "nqn", d.NQN)
		addText(node, "serial", d.Serial)
		w.entry(node, &d.Entry)
		volumes := &yaml.Node{Kind: yaml.SequenceNode}
		for _, v := range d.Volumes {
			volumes.Content = append(volumes.Content, w.volume(v))
		}
		addFilled(node, "volumes", volumes)
		list.Content = append(list.Content, node)
	}
	root := &yaml.Node{Kind: yaml.MappingNode}
	add(root, "devices", list)
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	err := errors.Join(w.err, encoder.Encode(root), encoder.Close())
	return text.Bytes(), err
}

func (w *writer) volume(v *Volume) *yaml.Node {
	w.secretFiles = v.SecretFiles
	node := w.message(v.Spec.ProtoReflect(), "")
	if v.NSID != 0 {
		add(node, "nsid", plain(v.NSID))
	}
	w.entry(node, &v.Entry)
	return node
}

func (w *writer) entry(node *yaml.Node, e *Entry) {
	node.HeadComment = e.Comment
	labels := &yaml.Node{Kind: yaml.MappingNode}
	for _, key := range slices.Sorted(maps.Keys(e.Labels)) {
		add(labels, key, quoted(e.Labels[key]))
	}
	addFilled(node, "labels", labels)
	addFilled(node, "limits", w.message(e.limits().ProtoReflect(), "limits"))
}

func (w *writer) message(message protoreflect.Message, parent string) *yaml.Node {
	if len(message.GetUnknown()) > 0 {
		w.err = errNewer
	}
	node := &yaml.Node{Kind: yaml.MappingNode}
	for _, field := range fieldsOf(message.Descriptor()) {
		name, value := string(field.Name()), message.Get(field)
		switch path := join(parent, name); {
		case isSecret(field):
			addText(node, name+fileSuffix, w.secretFiles[path])
		case isAction(field), !message.Has(field):
		case isNested(field):
			add(node, name, w.message(value.Message(), path))
		case field.IsList():
			list := &yaml.Node{Kind: yaml.SequenceNode}
			for i := range value.List().Len() {
				list.Content = append(list.Content, w.scalar(field, value.List().Get(i)))
			}
			add(node, name, list)
		default:
			add(node, name, w.scalar(field, value))
		}
	}
	return node
}

func (w *writer) scalar(field protoreflect.FieldDescriptor, value protoreflect.Value) *yaml.Node {
	if field.Kind() == protoreflect.StringKind {
		return quoted(value.String())
	}
	if enum := field.Enum(); enum != nil {
		if known := enum.Values().ByNumber(value.Enum()); known != nil {
			return quoted(enumWords(enum)[known.Index()])
		}
		w.err = errNewer
	}
	return plain(value)
}

func plain(value any) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: fmt.Sprint(value)} }

// quoted is text, which the encoder quotes wherever it would read as something else.
func quoted(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
}

func add(mapping *yaml.Node, key string, value *yaml.Node) {
	mapping.Content = append(mapping.Content, quoted(key), value)
}

func addText(mapping *yaml.Node, key, text string) {
	if text != "" {
		add(mapping, key, quoted(text))
	}
}

func addFilled(mapping *yaml.Node, key string, value *yaml.Node) {
	if len(value.Content) > 0 {
		add(mapping, key, value)
	}
}
