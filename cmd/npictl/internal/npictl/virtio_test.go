package npictl

import (
	"encoding/xml"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestVirtioDevice(t *testing.T) {
	r := newRig(t, func(r *rig) { r.config.RunDir = filepath.Join(r.dir, `it's "$a" <b&c>,\`) })
	socket := filepath.Join(r.config.RunDir, "virtio27", "vhost")
	r.expect("device create virtio27 --max-queues 4", 0, "virtio-blk")
	r.expect("device create virtio27", 0)
	r.expect("device create virtio27 --max-queues 2", exitFailed, "another max_queues")
	r.expect("device create virtio1 --max-queues 65", exitFailed, "the most is 64")
	r.expect("device create virtio1 --transport window", exitUsage, "takes only")
	r.expect("device show virtio_blk:sma-27", 0, "waiting for a host")

	_, line := r.run("device show virtio27 --format qemu")
	printed, err := exec.Command("sh", "-c", `printf '%s\n' `+line).Output()
	r.must(err)
	for _, want := range []string{"share=on", "path=" + strings.ReplaceAll(socket, ",", ",,") + ",reconnect-ms=", "num-queues=4\n"} {
		if !strings.Contains(string(printed), want) {
			t.Errorf("no %q in %s", want, printed)
		}
	}

	_, elements := r.run("device show virtio27 --format libvirt")
	var domain struct {
		Source struct {
			Path string `xml:"path,attr"`
		} `xml:"devices>disk>source"`
	}
	r.must(xml.Unmarshal([]byte("<domain>"+elements+"</domain>"), &domain))
	if domain.Source.Path != socket || !strings.Contains(elements, "'vdab'") {
		t.Errorf("libvirt would get %s", elements)
	}
	r.expect("device delete virtio27", 0, "Deleted")
}
