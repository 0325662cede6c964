package api

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	maxWatchers = 32
	// watchPause makes one comparison serve a burst of changes.
	watchPause = 50 * time.Millisecond
	// watchPoll finds what hosts have done, since a poller tells nobody.
	watchPoll = time.Second
)

type watchEvent = npidv1.WatchResponse

// Watch compares whole snapshots, so a slow reader holds nothing up and queues nothing.
func (c *control) Watch(_ *npidv1.WatchRequest, stream grpc.ServerStreamingServer[watchEvent]) error {
	defer c.watchers.Add(-1)
	if c.watchers.Add(1) > maxWatchers {
		return model.Errorf(model.Exhausted, "the daemon has its limit of %d watchers", maxWatchers)
	}
	m := c.model
	var sent snapshot
	for first := true; ; first = false {
		changed := m.Changed()
		events := sent.advance(m.Snapshot())
		if first {
			events = append(events, &watchEvent{Event: &npidv1.WatchResponse_Synced_{Synced: new(npidv1.WatchResponse_Synced)}})
		}
		for _, event := range events {
			if err := stream.Send(event); err != nil {
				return err
			}
		}
		select {
		case <-changed:
			time.Sleep(watchPause)
		case <-time.After(watchPoll):
		case <-m.Closing():
			return model.ErrClosing
		case <-stream.Context().Done():
			return stream.Context().Err()
		}
	}
}

// snapshot is what a watcher has been told.
type snapshot struct {
	devices map[string]*npidv1.Device
	volumes map[string]*npidv1.Volume
}

// advance returns the events that lead to the new snapshot: a device comes before its volumes, and goes after them.
func (p *snapshot) advance(devices []*npidv1.Device, volumes []*npidv1.Volume) (events []*watchEvent) {
	next := snapshot{map[string]*npidv1.Device{}, map[string]*npidv1.Volume{}}
	for _, d := range devices {
		if next.devices[d.Name] = d; !proto.Equal(d, p.devices[d.Name]) {
			events = append(events, &watchEvent{Event: &npidv1.WatchResponse_Device{Device: d}})
		}
	}
	for _, v := range volumes {
		if next.volumes[v.Spec.Id] = v; !proto.Equal(v, p.volumes[v.Spec.Id]) {
			events = append(events, &watchEvent{Event: &npidv1.WatchResponse_Volume{Volume: v}})
		}
	}
	for id := range p.volumes {
		if next.volumes[id] == nil {
			events = append(events, &watchEvent{Event: &npidv1.WatchResponse_DetachedVolume{DetachedVolume: id}})
		}
	}
	for name := range p.devices {
		if next.devices[name] == nil {
			events = append(events, &watchEvent{Event: &npidv1.WatchResponse_DeletedDevice{DeletedDevice: name}})
		}
	}
	*p = next
	return events
}
