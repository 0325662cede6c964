package metrics

import (
	"slices"
	"testing"

	"github.com/npid-project/npid/internal/control/datapath"
)

func TestJobSeries(t *testing.T) {
	volumes := []Volume{{ID: "idle"}, {ID: "busy", Job: &Job{Kind: "move", State: "paused", DoneBytes: 3, TotalBytes: 8}}}
	families, err := New(func() []Device { return []Device{{Name: "d", Volumes: volumes}} }, func() []datapath.PollerStats { return nil }).Gather()
	if err != nil {
		t.Fatal(err)
	}
	got := map[string][]float64{}
	for _, family := range families {
		for _, series := range family.GetMetric() {
			got[family.GetName()] = append(got[family.GetName()], series.GetGauge().GetValue())
		}
	}
	for name, want := range map[string][]float64{"done_bytes": {3}, "size_bytes": {8}, "state": {0, 0, 1}} {
		if values := slices.Sorted(slices.Values(got["npid_volume_job_"+name])); !slices.Equal(values, want) {
			t.Errorf("%s is %v, want %v", name, values, want)
		}
	}
}
