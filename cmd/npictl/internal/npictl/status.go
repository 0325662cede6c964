package npictl

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/status"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (a *app) statusCommand() *cobra.Command {
	return a.leaf(&cobra.Command{
		Use: "status", Short: "Show devices, volumes and paths, and what is wrong",
		Long: "Show devices, volumes and paths as a tree, and what is wrong.\n\nThe exit status is 3 if anything is.",
	}, operand{}, a.status)
}

// listAll returns the devices, and the volumes by their device's name.
func (a *app) listAll(ctx context.Context) ([]*npidv1.Device, map[string][]*npidv1.Volume, error) {
	devices, err := a.client.ListDevices(ctx, &npidv1.ListDevicesRequest{})
	if err != nil {
		return nil, nil, err
	}
	volumes, err := a.client.ListVolumes(ctx, &npidv1.ListVolumesRequest{})
	byDevice := map[string][]*npidv1.Volume{}
	for _, v := range volumes.GetVolumes() {
		byDevice[v.GetDevice()] = append(byDevice[v.GetDevice()], v)
	}
	return devices.GetDevices(), byDevice, err
}

func (a *app) status(ctx context.Context, _ string) error {
	daemon, err := a.client.GetStatus(ctx, &npidv1.GetStatusRequest{})
	if err != nil {
		return err
	}
	devices, volumes, err := a.listAll(ctx)
	if err != nil {
		return err
	}
	if a.json {
		err = a.printJSON(statusJSON(daemon, devices, volumes))
	} else {
		a.printStatus(daemon, devices, volumes)
	}
	if err == nil && len(daemon.GetProblems()) > 0 {
		return errProblems
	}
	return err
}

func statusJSON(daemon *npidv1.GetStatusResponse, devices []*npidv1.Device, volumes map[string][]*npidv1.Volume) any {
	all := map[string]any{"daemon": asJSON(daemon)}
	deviceList, volumeList := []json.Marshaler{}, []json.Marshaler{}
	for _, d := range devices {
		deviceList = append(deviceList, asJSON(d))
		for _, v := range volumes[d.GetName()] {
			volumeList = append(volumeList, asJSON(v))
		}
	}
	all["devices"], all["volumes"] = deviceList, volumeList
	return all
}

func (a *app) printStatus(daemon *npidv1.GetStatusResponse, devices []*npidv1.Device, volumes map[string][]*npidv1.Volume) {
	accel := daemon.GetAccel()
	a.printf("npid %s, up %s, %s, %s accel (%s)", daemon.GetVersion(), daemon.GetUptime().AsDuration().Round(time.Second),
		plural(daemon.GetPollers(), "poller"), accel.GetDriver(), accel.GetKernel())
	a.printf("Host NQN %s", daemon.GetHostnqn())
	a.printf("")
	if len(devices) == 0 {
		a.printf("No devices yet. Make one with `npictl device create pf0vf0`.")
	}
	locked := false
	for _, d := range devices {
		a.printf("%s  %s", d.GetName(), list(deviceState(d), deviceKind(d)+" at "+deviceAddress(d), limitNote(d.GetLimits())))
		for i, v := range volumes[d.GetName()] {
			a.printVolume(v, i == len(volumes[d.GetName()])-1)
			locked = locked || v.GetState() == npidv1.VolumeState_VOLUME_STATE_LOCKED && v.GetSpec().GetEncryption().GetKeyRef() == ""
		}
	}
	a.printProblems(daemon.GetProblems(), len(devices) > 0)
	if locked {
		a.printf("Give a locked volume its key with `npictl volume unlock VOLUME --key-file FILE`.")
	}
}

func limitNote(limits *npidv1.Limits) string {
	text := describeLimits(limits)
	return when(text != "", "limited to "+text)
}

// branch returns what starts a node's own line, and the lines below it.
func branch(last bool) (own, below string) {
	if last {
		return "└─ ", "   "
	}
	return "├─ ", "│  "
}

func (a *app) printVolume(v *npidv1.Volume, last bool) {
	own, below := branch(last)
	a.printf("%sns %d  %s  %s", own, v.GetNsid(), v.GetSpec().GetId(), list(summarizeVolume(v), limitNote(v.GetLimits())))
	for i, p := range v.GetPaths() {
		own, _ := branch(i == len(v.GetPaths())-1)
		a.printf("%s%s%s  %s", below, own, p.GetAddress(), summarizePath(p))
	}
}

func (a *app) printProblems(problems []string, anyDevices bool) {
	if len(problems) == 0 && !anyDevices {
		return
	}
	a.printf("")
	if len(problems) == 0 {
		a.printf("Nothing is wrong.")
		return
	}
	a.printf("%s:", plural(len(problems), "problem"))
	for _, problem := range problems {
		a.printf("  %s", problem)
	}
}

func (a *app) watchCommand() *cobra.Command {
	return a.leaf(&cobra.Command{Use: "watch", Short: "Print each device and volume, then each change, until interrupted"}, operand{}, a.watch)
}

func (a *app) watch(ctx context.Context, _ string) error {
	events, err := a.client.Watch(ctx, &npidv1.WatchRequest{})
	reached := err == nil
	for err == nil {
		var event *npidv1.WatchResponse
		if event, err = events.Recv(); err != nil {
			break
		}
		if a.json {
			err = json.NewEncoder(a.stdout).Encode(asJSON(event))
		} else if text := describeEvent(event); text != "" {
			a.printf("%s  %s", time.Now().Format("15:04:05.000"), text)
		}
	}
	switch {
	case ctx.Err() != nil:
		return nil
	case errors.Is(err, io.EOF):
		return errors.New("the daemon stopped")
	}
	return a.connection.explain(npidv1.ControlService_Watch_FullMethodName, status.Convert(err), reached)
}

func describeEvent(event *npidv1.WatchResponse) string {
	switch e := event.GetEvent().(type) {
	case *npidv1.WatchResponse_Device:
		return fmt.Sprintf("device %s: %s", e.Device.GetName(), list(deviceState(e.Device), limitNote(e.Device.GetLimits()), e.Device.GetLastError()))
	case *npidv1.WatchResponse_Volume:
		v := e.Volume
		return fmt.Sprintf("volume %s on %s: %s", v.GetSpec().GetId(), v.GetDevice(),
			list(word(v.GetState()), livePaths(v)+" paths live", limitNote(v.GetLimits()), v.GetLastError()))
	case *npidv1.WatchResponse_DeletedDevice:
		return "device " + e.DeletedDevice + ": deleted"
	case *npidv1.WatchResponse_DetachedVolume:
		return "volume " + e.DetachedVolume + ": detached"
	}
	return ""
}
