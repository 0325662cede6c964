// Package importer turns SPDK's saved configuration, and nvme-cli's files, into the entries of an apply file.
//
// It never guesses where a wrong guess would harm data or weaken access. It leaves such a thing out, and says so.
package importer

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/npid-project/npid/cmd/npictl/internal/fleet"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Result is an import. Set KeyFolder before it starts.
type Result struct {
	// KeyFolder is where the caller will write Secrets.
	KeyFolder string

	Devices []*fleet.Device
	// Notes say what was not carried, and what will differ.
	Notes []string
	// Secrets has the keys that were written in the source, by the path of the file that Devices name for each.
	Secrets map[string]string

	functions uint32
}

func (r *Result) notef(format string, arguments ...any) {
	if note := fmt.Sprintf(format, arguments...); !slices.Contains(r.Notes, note) {
		r.Notes = append(r.Notes, note)
	}
}

var unsafeInName = regexp.MustCompile(`[^A-Za-z0-9_-]`)

// keep returns the file for a secret. Equal secrets share one, and others never do.
func (r *Result) keep(name, kind, secret string) string {
	if r.Secrets == nil {
		r.Secrets = map[string]string{}
	}
	name = unsafeInName.ReplaceAllString(name[:min(len(name), 100)], "_")
	for ; ; name += "_" {
		path := filepath.Join(r.KeyFolder, name+"."+kind)
		if present, taken := r.Secrets[path]; !taken || present == secret {
			r.Secrets[path] = secret
			return path
		}
	}
}

// addFunction adds the next PCIe device.
func (r *Result) addFunction(from string) *fleet.Device {
	d := &fleet.Device{Spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: &npidv1.PcieSpec{PhysicalId: r.functions}}}}
	d.Comment = fmt.Sprintf("pf%dvf0, from %q", r.functions, from)
	r.Devices = append(r.Devices, d)
	r.functions++
	return d
}

// The paths of the fields that hold secrets.
const (
	dataKey          = "encryption.key"
	hostSecret       = "connection.authentication.host_secret"
	controllerSecret = "connection.authentication.controller_secret"
	tlsKey           = "connection.tls.key"
)

func address(host, port string) string {
	if port == "" {
		return host
	}
	return net.JoinHostPort(host, port)
}

// asUTF8 goes by a byte order mark, if there is one.
func asUTF8(text []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	return text, err
}

// decodeJSON names the line of a mistake.
func decodeJSON(text []byte, into any) error {
	text, err := asUTF8(text)
	if err != nil {
		return err
	}
	err = json.Unmarshal(text, into)
	lineAt := func(offset int64) int { return 1 + bytes.Count(text[:min(int(offset), len(text))], []byte("\n")) }
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("line %d: this is not JSON: %w", lineAt(syntax.Offset), err)
	}
	if kind, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("line %d: the JSON has the wrong kind of value (%s) at %q", lineAt(kind.Offset), kind.Value, kind.Field)
	}
	return err
}
