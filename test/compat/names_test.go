//go:build compat

package compat

import (
	"io"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/test/internal/rig"
)

// checkKept fails for each name that a release had and this tree lacks. The
// sample is one that the release must have, which shows that its names were found.
func checkKept(t *testing.T, released, present []string, sample string) {
	t.Helper()
	if !slices.Contains(released, sample) {
		t.Fatalf("%q is not among the release's names: %q", sample, released)
	}
	for _, name := range released {
		if !slices.Contains(present, name) {
			t.Errorf("gone: %s", name)
		}
	}
	t.Logf("the release has %d names", len(released))
}

func TestCommandsAndFlags(t *testing.T) {
	all := func(t *testing.T, release rig.Release) (names []string) {
		for _, program := range []string{"npid", "npictl", "npihost"} {
			names = append(names, usage(t, release.Program(t, program))...)
		}
		return names
	}
	present := all(t, "")
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		checkKept(t, all(t, release), present, "npictl volume attach -d, for --device VALUE")
	})
}

var (
	helpSection = regexp.MustCompile(`(?m)^([A-Z][\w ]*):\n((?:  .*\n?)+)`)
	helpCommand = regexp.MustCompile(`(?m)^  (\S+)`)
	helpFlag    = regexp.MustCompile(`(?m)^  (?:(-\w), |    )(--[\w-]+)( \S)?`)
)

// usage lists the aliases and flags of a command and all below it, as their help gives them.
func usage(t *testing.T, program string, command ...string) []string {
	t.Helper()
	prefix := strings.Join(append([]string{filepath.Base(program)}, command...), " ")
	names := []string{prefix}
	help := rig.Output(t, exec.Command(program, append(slices.Clone(command), "--help")...))
	for _, section := range helpSection.FindAllStringSubmatch(help, -1) {
		switch title, body := section[1], section[2]; {
		case title == "Aliases":
			for alias := range strings.SplitSeq(strings.TrimSpace(body), ", ") {
				names = append(names, prefix+", as "+alias)
			}
		case strings.HasSuffix(title, "Commands"):
			for _, below := range helpCommand.FindAllStringSubmatch(body, -1) {
				names = append(names, usage(t, program, append(slices.Clone(command), below[1])...)...)
			}
		case strings.HasSuffix(title, "Flags"):
			for _, flag := range helpFlag.FindAllStringSubmatch(body, -1) {
				short, long := flag[1], flag[2]
				if flag[3] != "" {
					long += " VALUE"
				}
				names = append(names, prefix+" "+long)
				if short != "" {
					names = append(names, prefix+" "+short+", for "+long)
				}
			}
		}
	}
	return names
}

func TestConfigurationKeys(t *testing.T) {
	npid := rig.Program(t, "npid")
	present := configKeys(t, npid)
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		checkKept(t, configKeys(t, release.Program(t, "npid")), present, "fabric.targets.auth.dh_groups")
		rig.Output(t, exec.Command(npid, "check-config", filepath.Join(release.Source(t), "deploy", "npid.yaml")))
	})
}

// configKeys lists the keys below one. npid names them when it meets an unknown key, and takes a lone value for a list.
func configKeys(t *testing.T, npid string, parents ...string) (keys []string) {
	t.Helper()
	text := "{no_such_key: 1}"
	for _, parent := range slices.Backward(parents) {
		text = "{" + parent + ": " + text + "}"
	}
	file := filepath.Join(t.TempDir(), "npid.yaml")
	must(t, os.WriteFile(file, []byte(text), 0o600))
	complaint, err := exec.Command(npid, "check-config", file).CombinedOutput()
	if err == nil {
		t.Fatalf("npid took %s", text)
	}
	_, list, found := strings.Cut(strings.TrimSpace(string(complaint)), "those here are: ")
	if !found {
		return nil
	}
	for key := range strings.SplitSeq(list, ", ") {
		path := append(slices.Clone(parents), key)
		keys = append(append(keys, strings.Join(path, ".")), configKeys(t, npid, path...)...)
	}
	return keys
}

func TestMetrics(t *testing.T) {
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		address := rig.FreeAddress(t)
		s := newSite(t, release, rig.Options{Release: release, Supervised: true, Metrics: address}, 4096)
		device := s.daemon.CreateDevice(t, rig.Function(0))
		use := func() []string {
			s.npictl(t, "device", "create", "pf0vf0")
			s.attach(t, s.target.VolumeIDs[0], "pf0vf0", s.discovered("--key-file", s.keyFile)...)
			rig.StartLoad(t, device.GetPath(), host.Options{}, workload.VerifyOptions{}).Finish(t)
			return scrape(t, address)
		}
		released := use()
		for _, name := range documentedMetrics(t, release) {
			if !slices.ContainsFunc(released, func(s string) bool { return strings.HasPrefix(s, "npid_"+name+" is a ") }) {
				t.Errorf("this test does not make the release show %s", name)
			}
		}
		s.daemon.Upgrade(t)
		checkKept(t, released, use(), `npid_volume_bytes_total has op="write"`)
	})
}

var (
	metricType   = regexp.MustCompile(`(?m)^# TYPE (npid_\w+) (\w+)`)
	metricSeries = regexp.MustCompile(`(?m)^(npid_\w+)\{(.*)\}`)
	metricLabel  = regexp.MustCompile(`(\w+)="[^"]*"`)
	// The values of these labels are no names that a query would hold.
	freeLabels = []string{"version", "kernel", "le", "code"}
)

// scrape lists each metric's type, its labels and their values.
func scrape(t *testing.T, address string) (facts []string) {
	t.Helper()
	reply, err := (&http.Client{Timeout: rig.Patience}).Get("http://" + address + "/metrics")
	must(t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	must(t, err)
	for _, metric := range metricType.FindAllStringSubmatch(string(text), -1) {
		facts = append(facts, metric[1]+" is a "+metric[2])
	}
	for _, series := range metricSeries.FindAllStringSubmatch(string(text), -1) {
		for _, label := range metricLabel.FindAllStringSubmatch(series[2], -1) {
			if slices.Contains(freeLabels, label[1]) {
				label[0] = label[1]
			}
			facts = append(facts, series[1]+" has "+label[0])
		}
	}
	slices.Sort(facts)
	return slices.Compact(facts)
}

// documentedMetrics returns the names in the first column of the tables in a release's manual.
func documentedMetrics(t *testing.T, release rig.Release) (names []string) {
	t.Helper()
	firstCell, name := regexp.MustCompile(`(?m)^\|[^|]*`), regexp.MustCompile("`(?:npid_)?([a-z]\\w+)`")
	must(t, filepath.WalkDir(filepath.Join(release.Source(t), "docs"), func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Base(path) != "metrics.md" {
			return err
		}
		page, err := os.ReadFile(path)
		for _, match := range name.FindAllStringSubmatch(strings.Join(firstCell.FindAllString(string(page), -1), ""), -1) {
			names = append(names, match[1])
		}
		return err
	}))
	if len(names) == 0 {
		t.Fatal("the release's manual names no metric")
	}
	return names
}
