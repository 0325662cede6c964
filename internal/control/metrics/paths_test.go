package metrics

import (
	"testing"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/internal/control/datapath"
)

func TestPathsWithOneAddressHaveTheirOwnSeries(t *testing.T) {
	var volume Volume
	for _, way := range []remote.Endpoint{{}, {Interface: "eth1"}, {Source: "192.0.2.7"}} {
		way.Address = "192.0.2.1:4420"
		volume.Fabric.Paths = append(volume.Fabric.Paths, remote.PathStatus{Endpoint: way, State: remote.PathLive})
	}
	devices := func() []Device { return []Device{{Name: "pf0", Volumes: []Volume{volume}}} }
	families, err := New(devices, func() []datapath.PollerStats { return nil }).Gather()
	if err != nil {
		t.Fatal(err)
	}
	series := 0
	for _, family := range families {
		if family.GetName() == "npid_path_up" {
			series = len(family.GetMetric())
		}
	}
	if series != len(volume.Fabric.Paths) {
		t.Errorf("%d paths have %d series", len(volume.Fabric.Paths), series)
	}
}
