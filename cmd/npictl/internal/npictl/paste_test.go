package npictl

import (
	"encoding/json"
	"encoding/xml"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/control/qmp"
)

func TestWhatIsPastedNamesTheSocketWhateverItsPath(t *testing.T) {
	r := newRig(t, func(r *rig) { r.config.RunDir = filepath.Join(r.dir, `it's "$a" <b&c>,\`) })
	r.expect("device create pf0vf0", 0)
	check := func(argument string) {
		t.Helper()
		var drive qmp.Drive
		r.must(json.Unmarshal([]byte(argument), &drive))
		if drive.Socket.Path != filepath.Join(r.config.RunDir, "pf0vf0", "cntrl") || drive.TimeoutMS < 3600_000 {
			t.Errorf("QEMU would get %s", argument)
		}
	}

	_, line := r.run("device show pf0vf0 --format qemu --memory 2g")
	printed, err := exec.Command("sh", "-c", `printf '%s\n' `+line).Output()
	r.must(err)
	options, device, _ := strings.Cut(string(printed), "\n-device\n")
	if !strings.Contains(options, "size=2G,share=on") {
		t.Errorf("the memory is not shared: %s", options)
	}
	check(device)

	_, elements := r.run("device show pf0vf0 --format libvirt")
	var domain struct {
		Access struct {
			Mode string `xml:"mode,attr"`
		} `xml:"memoryBacking>access"`
		Args []struct {
			Value string `xml:"value,attr"`
		} `xml:"commandline>arg"`
	}
	r.must(xml.Unmarshal([]byte("<domain>"+elements+"</domain>"), &domain))
	if domain.Access.Mode != "shared" || len(domain.Args) != 2 {
		t.Fatalf("libvirt would get %+v", domain)
	}
	check(domain.Args[1].Value)

	r.expect("device show pf0vf0 --format xen", exitUsage, "qemu or libvirt")
	r.expect("device show pf0vf0 --format qemu --memory 1G,share=off", exitUsage, "a size such as")
	r.expect("device create pf0vf1 --transport window", 0)
	r.expect("device show pf0vf1 --format qemu", exitFailed, "only vfio-user")
}
