package store

import (
	"encoding/json"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// The first release ignores a record's unknown fields, and refuses those of its spec.
func TestTheFirstReleaseCannotOpenAHeldVolume(t *testing.T) {
	for _, v := range []Volume{{}, {Held: true}, {Held: true, Detaching: true}} {
		v.Spec = &npidv1.VolumeSpec{Id: "a"}
		text := PutVolume(v).value
		var whole envelope
		if err := json.Unmarshal(text, &whole); err != nil {
			t.Fatal(err)
		}
		err := protojson.Unmarshal(whole.Spec, new(npidv1.VolumeSpec))
		if refused := err != nil && strings.Contains(err.Error(), "held"); refused != (v.Held && !v.Detaching) {
			t.Errorf("the spec of %s gives %v", text, err)
		}
		read := Volume{Spec: new(npidv1.VolumeSpec)}
		if err := decode(text, &read, read.Spec); err != nil || read.Held != v.Held || read.Spec.Id != "a" {
			t.Errorf("%s reads back as %+v: %v", text, read, err)
		}
	}
}
