// Package report describes a controller, and the results of workloads, as text for people and as JSON for programs.
package report

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
)

// Report is something that can be printed. Its JSON is that of the value itself.
type Report interface {
	rows() []row
}

// row is a label and its value. The zero row separates groups.
type row struct {
	label string
	value any
}

// Print writes a report as a table, or as JSON.
func Print(w io.Writer, r Report, asJSON bool) error {
	if asJSON {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(r)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, line := range r.rows() {
		if line.label != "" {
			fmt.Fprintf(table, "%s\t%v", line.label, line.value)
		}
		fmt.Fprintln(table)
	}
	return table.Flush()
}

// Bytes returns a size in binary units, such as "1.5 GiB".
func Bytes(size float64) string {
	units := []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"}
	for size >= 1024 && len(units) > 1 {
		size, units = size/1024, units[1:]
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", size), ".0") + " " + units[0]
}

// flag is a name that applies or does not.
type flag struct {
	name string
	set  bool
}

func namesOf(flags ...flag) []string {
	names := []string{}
	for _, f := range flags {
		if f.set {
			names = append(names, f.name)
		}
	}
	return names
}

func list(names []string) string {
	if len(names) == 0 {
		return "none"
	}
	return strings.Join(names, ", ")
}
