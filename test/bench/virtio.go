package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// nameNVMe is npid with NVMe devices, in a row where the others have virtio-blk.
const nameNVMe = "npid-nvme"

func (b *bench) spdkProgram(plan deployment) string {
	if plan.virtio {
		return filepath.Join(b.spdkTree, "build", "bin", "vhost")
	}
	return filepath.Join(b.spdkTree, "build", "bin", "nvmf_tgt")
}

// hasSPDK leaves SPDK out of the virtio-blk rows if its tree was built without vhost.
func (b *bench) hasSPDK(plan deployment) bool {
	if b.spdkTree == "" || !plan.virtio {
		return b.spdkTree != ""
	}
	_, err := os.Stat(b.spdkProgram(plan))
	if err != nil {
		fmt.Fprintf(b.progress, "(without SPDK: %v) ", err)
	}
	return err == nil
}

func (d *daemon) provisionVirtio(ctx context.Context, port int, exports []export) error {
	return severalAtOnce(len(exports), func(i int) error {
		reply, err := d.control.CreateDevice(ctx, &npidv1.CreateDeviceRequest{
			Spec:   &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_VirtioBlk{VirtioBlk: &npidv1.VirtioBlkSpec{PhysicalId: uint32(i)}}},
			Volume: exports[i].spec(port, false),
		})
		d.paths[i] = reply.GetDevice().GetPath()
		return err
	})
}

// vhostSteps have SPDK show an export as a virtio-blk device.
func vhostSteps(e export, socket string, port int) []rpc {
	steps, encrypted := volumeSteps(e, port, false)
	return append(steps, rpc{"vhost_create_blk_controller", object{"ctrlr": filepath.Base(socket), "dev_name": encrypted}})
}
