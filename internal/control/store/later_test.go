package store

import (
	"encoding/json"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestKeyReferenceStaysOutOfTheFirstReleasesSight(t *testing.T) {
	spec, back := &npidv1.VolumeSpec{Encryption: &npidv1.Encryption{KeyRef: "vault:a/b"}}, new(npidv1.VolumeSpec)
	text := encode(&Volume{}, spec)
	if err := decode(text, &Volume{}, back); err != nil || back.Encryption.KeyRef != "vault:a/b" || !proto.Equal(back, spec) {
		t.Errorf("%s came back as %v: %v", text, back, err)
	}
	var whole envelope
	if err := json.Unmarshal(text, &whole); err != nil || string(whole.Spec) != `{"encryption":{}}` {
		t.Errorf("the first release would read %s: %v", whole.Spec, err)
	}
}

func TestLaterFieldsOfAFunctionStayOutOfTheFirstReleasesSight(t *testing.T) {
	spec := &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: &npidv1.PcieSpec{
		PhysicalId: 3, Owner: "1001", Interrupts: npidv1.Interrupts_INTERRUPTS_MSI,
	}}}
	text, back := encode(&Device{}, spec), new(npidv1.DeviceSpec)
	if err := decode(text, &Device{}, back); err != nil || !proto.Equal(back, spec) || back.GetPcie().GetOwner() == "" {
		t.Errorf("%s came back as %v: %v", text, back, err)
	}
	var whole envelope
	if err := json.Unmarshal(text, &whole); err != nil || strings.ReplaceAll(string(whole.Spec), " ", "") != `{"pcie":{"physicalId":3}}` {
		t.Errorf("the first release would read %s: %v", whole.Spec, err)
	}
}
