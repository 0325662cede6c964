package npictl

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// show prints a reply as JSON if that was asked for, and otherwise calls text.
func (a *app) show(reply proto.Message, text func()) error {
	if !a.json {
		text()
		return nil
	}
	return a.printJSON(asJSON(reply))
}

func (a *app) printJSON(value any) error {
	encoder := json.NewEncoder(a.stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// protoJSON lets encoding/json lay a message out; protojson's own spacing varies on purpose.
type protoJSON struct{ proto.Message }

func asJSON(m proto.Message) json.Marshaler { return protoJSON{m} }

func (p protoJSON) MarshalJSON() ([]byte, error) {
	return protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Marshal(p.Message)
}

func (a *app) printf(format string, args ...any) {
	fmt.Fprintln(a.stdout, printable(fmt.Sprintf(format, args...)))
}

// printable keeps text that came from a target from driving the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

// table lines up columns.
type table struct{ rows [][]string }

func newTable(header ...any) *table {
	t := &table{}
	t.row(header...)
	return t
}

func (t *table) row(cells ...any) {
	row := make([]string, len(cells))
	for i, cell := range cells {
		row[i] = cmp.Or(printable(fmt.Sprint(cell)), "-")
	}
	t.rows = append(t.rows, row)
}

// field adds a line of a description, unless it has no value.
func (t *table) field(name, value string) {
	if value != "" {
		t.row(name+":", value)
	}
}

func (t *table) print(w io.Writer) {
	var text bytes.Buffer
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range t.rows {
		fmt.Fprintln(columns, strings.Join(row, "\t"))
	}
	_ = columns.Flush()
	_, _ = text.WriteTo(w)
}

// word gives MULTIPATH_POLICY_ROUND_ROBIN as "round-robin", and an unspecified value as "".
func word(e protoreflect.Enum) string {
	values := e.Descriptor().Values()
	value := values.ByNumber(e.Number())
	if value == nil {
		return strconv.Itoa(int(e.Number())) // from a newer daemon
	}
	if e.Number() == 0 {
		return ""
	}
	prefix := strings.TrimSuffix(string(values.ByNumber(0).Name()), "UNSPECIFIED")
	return strings.ReplaceAll(strings.ToLower(strings.TrimPrefix(string(value.Name()), prefix)), "_", "-")
}

func scaled(n, step float64, units ...string) string {
	for len(units) > 1 && n >= step {
		n, units = n/step, units[1:]
	}
	return strings.TrimSuffix(strconv.FormatFloat(n, 'f', 1, 64), ".0") + units[0]
}

func byteSize[N uint32 | uint64 | float64](n N) string {
	return scaled(float64(n), 1024, " B", " KiB", " MiB", " GiB", " TiB", " PiB")
}

func count[N uint64 | float64](n N) string { return scaled(float64(n), 1000, "", "k", "M", "G") }

func latency(d time.Duration) string {
	if d == 0 {
		return ""
	}
	return scaled(float64(d)/float64(time.Microsecond), 1000, " µs", " ms", " s")
}

func plural[N int | uint32 | uint64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// list joins the parts that are not empty.
func list(parts ...string) string {
	var kept []string
	for _, part := range parts {
		if part != "" {
			kept = append(kept, part)
		}
	}
	return strings.Join(kept, ", ")
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

// warn writes to standard error, so that JSON output stays whole.
func (a *app) warn(warnings []string) {
	for _, warning := range warnings {
		fmt.Fprintln(a.stderr, "npictl: warning:", warning)
	}
}
