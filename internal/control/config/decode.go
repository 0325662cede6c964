package config

import (
	"bytes"
	"encoding"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/npid-project/npid/internal/yamlhint"
)

// Load reads a file over the defaults. Its error lists every fault, each with its line and key.
func Load(path string) (*Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("configuration: %w", err)
	}
	return parse(path, text)
}

func parse(path string, text []byte) (*Config, error) {
	c := Default()
	c.origins, c.path, c.text = map[string]string{}, path, text
	var document, extra yaml.Node
	stream := yaml.NewDecoder(bytes.NewReader(text))
	if err := stream.Decode(&document); errors.Is(err, io.EOF) {
		return c, nil
	} else if err != nil {
		return nil, syntaxError(path, text, err)
	}
	if err := stream.Decode(&extra); err == nil && !isNull(extra.Content[0]) {
		return nil, fmt.Errorf("%s:%d: a second document begins here; keep all settings in one", path, extra.Line)
	} else if err != nil && !errors.Is(err, io.EOF) {
		return nil, syntaxError(path, text, err)
	}
	d := decoder{path: path, origins: c.origins, budget: maxValues}
	d.value(document.Content[0], reflect.ValueOf(c).Elem(), "")
	if d.faults != nil {
		return nil, errors.Join(findSlip(path, text), errors.Join(d.faults...))
	}
	return c, nil
}

func findSlip(path string, text []byte) error {
	if line, cause, found := yamlhint.Find(text); found {
		return fmt.Errorf("%s:%d: %s", path, line, cause)
	}
	return nil
}

func syntaxError(path string, text []byte, err error) error {
	if slip := findSlip(path, text); slip != nil {
		return slip
	}
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if located, ok := strings.CutPrefix(message, "line "); ok {
		return fmt.Errorf("%s:%s", path, located)
	}
	return fmt.Errorf("%s: %s", path, message)
}

// maxValues bounds what aliases can expand to.
const maxValues = 20_000

// decoder fills structs from YAML nodes. The library's own would name neither
// the key nor, for a value with its own parser, the line.
type decoder struct {
	path    string
	origins map[string]string
	faults  []error
	budget  int
}

func (d *decoder) origin(node *yaml.Node, key string) string {
	return strings.TrimSuffix(fmt.Sprintf("%s:%d: %s", d.path, node.Line, key), ": ")
}

func (d *decoder) fail(node *yaml.Node, key string, err error) {
	d.faults = append(d.faults, fmt.Errorf("%s: %w", d.origin(node, key), err))
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.Tag == "!!null" }

// follow resolves an alias, and returns nil once the budget is spent.
func (d *decoder) follow(node *yaml.Node, key string) *yaml.Node {
	if d.budget--; d.budget == 0 {
		d.fail(node, key, errors.New("the file has too many values, or an alias that holds itself"))
	}
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if d.budget <= 0 {
		return nil
	}
	return node
}

func (d *decoder) value(node *yaml.Node, into reflect.Value, key string) {
	if node = d.follow(node, key); node == nil {
		return
	}
	if into.Kind() == reflect.Pointer && (!isNull(node) || into.Type().Elem().Kind() == reflect.Struct) {
		// A bare "tls:" asks for TLS and lacks its key. It must not mean plaintext.
		into.Set(reflect.New(into.Type().Elem()))
		into = into.Elem()
	}
	if isNull(node) && !strings.HasSuffix(key, "]") { // In a list, "null" may be a name.
		return
	}
	_, parsesText := into.Addr().Interface().(encoding.TextUnmarshaler)
	switch {
	case into.Kind() == reflect.Struct && !parsesText:
		d.mapping(node, into, key)
	case into.Kind() == reflect.Slice && (!parsesText || node.Kind == yaml.SequenceNode):
		d.list(node, into, key, parsesText)
	case node.Kind != yaml.ScalarNode:
		d.fail(node, key, errors.New("want a single value"))
	default:
		if err := setScalar(into, strings.TrimSpace(node.Value)); err != nil {
			d.fail(node, key, err)
		}
	}
}

// list takes a lone value as a list of one. A slice that parses text adds to itself.
func (d *decoder) list(node *yaml.Node, into reflect.Value, key string, parsesText bool) {
	items := node.Content
	if node.Kind != yaml.SequenceNode {
		items = []*yaml.Node{node}
	}
	into.SetZero()
	for i, item := range items {
		itemKey := fmt.Sprintf("%s[%d]", key, i)
		d.origins[itemKey] = d.origin(item, itemKey)
		if parsesText {
			d.value(item, into, itemKey)
			continue
		}
		into.Set(reflect.Append(into, reflect.Zero(into.Type().Elem())))
		d.value(item, into.Index(i), itemKey)
	}
}

func (d *decoder) mapping(node *yaml.Node, into reflect.Value, parent string) {
	fields := fieldsOf(into.Type())
	names := slices.Sorted(maps.Keys(fields))
	if node.Kind != yaml.MappingNode {
		d.fail(node, parent, fmt.Errorf("want keys with values, from: %s", strings.Join(names, ", ")))
		return
	}
	d.merge(node, into, parent)
	seen := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		name, value := pair[0], pair[1]
		key := strings.TrimPrefix(parent+"."+name.Value, ".")
		// Case and the choice of - or _ cannot make one key into another.
		canonical := strings.ReplaceAll(strings.ToLower(strings.TrimSpace(name.Value)), "-", "_")
		field, known := fields[canonical]
		switch {
		case name.Tag == "!!merge":
		case !known:
			d.fail(name, key, fmt.Errorf("unknown key; those here are: %s", strings.Join(names, ", ")))
		case seen[canonical] != 0:
			d.fail(name, key, fmt.Errorf("already set on line %d", seen[canonical]))
		default:
			seen[canonical] = name.Line
			key = strings.TrimPrefix(parent+"."+canonical, ".")
			d.origins[key] = d.origin(name, key)
			d.field(value, into.FieldByIndex(field.Index), key, strings.HasSuffix(field.Tag.Get("yaml"), ",path"))
		}
	}
}

// merge applies "<<" keys, before the mapping's own.
func (d *decoder) merge(node *yaml.Node, into reflect.Value, key string) {
	for pair := range slices.Chunk(node.Content, 2) {
		if pair[0].Tag != "!!merge" {
			continue
		}
		sources := pair[1:]
		if pair[1].Kind == yaml.SequenceNode {
			sources = pair[1].Content
		}
		for _, source := range slices.Backward(sources) {
			d.value(source, into, key)
		}
	}
}

// field takes a relative path from the file's own folder.
func (d *decoder) field(node *yaml.Node, into reflect.Value, key string, isPath bool) {
	d.value(node, into, key)
	if path := into.String(); isPath && path != "" && !filepath.IsAbs(path) {
		if absolute, err := filepath.Abs(filepath.Join(filepath.Dir(d.path), path)); err == nil {
			into.SetString(absolute)
		}
	}
}

func fieldsOf(t reflect.Type) map[string]reflect.StructField {
	fields := map[string]reflect.StructField{}
	for _, field := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(field.Tag.Get("yaml"), ","); name != "" {
			fields[name] = field
		}
	}
	return fields
}

func setScalar(into reflect.Value, text string) (err error) {
	switch value := into.Addr().Interface().(type) {
	case encoding.TextUnmarshaler:
		return value.UnmarshalText([]byte(strings.ToLower(text)))
	case *string:
		*value = text
	case *time.Duration:
		if *value, err = time.ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", ""))); err != nil || *value < 0 {
			return fmt.Errorf("%q is not a time with its unit, such as 5s, 250ms or 50us", text)
		}
	case *int:
		if *value, err = strconv.Atoi(text); err != nil {
			return fmt.Errorf("%q is not a whole number", text)
		}
	case *bool:
		switch strings.ToLower(text) {
		case "true", "yes", "on":
			*value = true
		case "false", "no", "off":
			*value = false
		default:
			return fmt.Errorf("%q is neither true nor false", text)
		}
	default:
		panic("config: no parser for " + into.Type().String())
	}
	return nil
}
