package metrics

import (
	"slices"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/control/datapath"
)

func TestUserLabelsAreSeriesToJoinOn(t *testing.T) {
	devices := func() []Device {
		return []Device{{Name: "pf0", Labels: map[string]string{"device": `a"b`}, Volumes: []Volume{{ID: "v", Labels: map[string]string{"a.b/c": "gold"}}}}}
	}
	families, err := New(devices, func() []datapath.PollerStats { return nil }).Gather()
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, family := range families {
		if strings.HasSuffix(family.GetName(), "_label_info") {
			for _, label := range family.GetMetric()[0].GetLabel() {
				got = append(got, label.GetName()+"="+label.GetValue())
			}
		}
	}
	if want := strings.Fields(`device=pf0 key=device value=a"b device=pf0 key=a.b/c value=gold volume=v`); !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}
