package config

import (
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

func load(t *testing.T, text string) (*Config, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	for name, content := range map[string]string{
		"npid.yaml":  text,
		"host":       "DHHC-1:00:aGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGicgrbe:\n",
		"controller": "DHHC-1:00:Y2NjY2NjY2NjY2NjY2NjY2NjY2NjY2NjY2NjY2NjY2O1g8Y8:",
		"psk":        "\ufeffNVMeTLSkey-1:01:dHR0dHR0dHR0dHR0dHR0dHR0dHR0dHR0dHR0dHR0dHTHTWxY:\r\n",
	} {
		if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	c, err := Load("npid.yaml")
	if err == nil {
		err = c.Check()
		c.origins, c.path, c.text, c.files = nil, "", nil, nil
	}
	return c, err
}

func mustLoad(t *testing.T, text string) *Config {
	t.Helper()
	c, err := load(t, text)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestEmptyFilesGiveTheDefaults(t *testing.T) {
	for _, text := range []string{"", "\n", "\ufeff", "# nothing\n", "---\n", "{}", "log:\npollers:\n"} {
		if got := mustLoad(t, text); !reflect.DeepEqual(got, Default()) {
			t.Errorf("%q gave %+v", text, got)
		}
	}
}

func sample(t testing.TB) string {
	text, err := os.ReadFile("../../../deploy/npid.yaml")
	if err != nil {
		t.Fatal(err)
	}
	return regexp.MustCompile(`(?m)^#([a-z]|  )`).ReplaceAllString(string(text), "$1")
}

func TestSampleShowsTheDefaults(t *testing.T) {
	got, err := parse("npid.yaml", []byte(sample(t)))
	if err != nil {
		t.Fatal(err)
	}
	want := Default()
	got.Accel.CPUs = nil
	for _, pair := range [][2]any{
		{got.Log, want.Log}, {got.Metrics, want.Metrics}, {got.Accel, want.Accel}, {got.Devices, want.Devices}, {got.Volumes, want.Volumes},
		{got.Pollers.PoolSize, want.Pollers.PoolSize}, {got.QMP.Timeout, want.QMP.Timeout}, {got.DrainTimeout, want.DrainTimeout},
	} {
		if !reflect.DeepEqual(pair[0], pair[1]) {
			t.Errorf("the sample has %+v, and the default is %+v", pair[0], pair[1])
		}
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const plain = "pollers:\n  cpus: 2-3\n  pool_size: 67108864\n  spin: 50us\naccel:\n  driver: lookaside\nvolumes:\n  deallocate: true\n"
	want := mustLoad(t, plain)
	if !slices.Equal(want.Pollers.CPUs, CPUList{2, 3}) || want.Pollers.PoolSize != 64<<20 || want.Pollers.Spin != 50*time.Microsecond || want.Pollers.Number() != 2 {
		t.Fatalf("read %+v", want.Pollers)
	}
	variants := []string{"\ufeff" + plain, "---\n" + plain + "...\n", plain + "---\n", strings.ToUpper(plain), strings.TrimSpace(plain)}
	utf16 := "\xff\xfe"
	for _, c := range plain {
		utf16 += string(c) + "\x00"
	}
	for _, change := range [][2]string{
		{"\n", "\r\n"}, {"\n", " \n\n"}, {"pool_size", "pool-size"}, {"true", "yes"}, {"true", `"True"`}, {"50us", "50 µs"},
		{"67108864", "64M"}, {"67108864", "64MiB"}, {"67108864", "64 mb"}, {"67108864", "0.0625G"},
		{"2-3", "[2, 3]"}, {"2-3", "2, 3"}, {"cpus: 2-3", "<<: {cpus: 2-3, spin: 1s}"},
	} {
		variants = append(variants, strings.ReplaceAll(plain, change[0], change[1]))
	}
	for _, text := range append(variants, utf16) {
		if got := mustLoad(t, text); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %+v", text, got)
		}
	}
}

func TestErrorsNameLineAndKey(t *testing.T) {
	for text, want := range map[string]string{
		"\npolers: {}":                                    "npid.yaml:2: polers: unknown key; those here are: accel,",
		"pollers:\n  cuont: 2":                            "npid.yaml:2: pollers.cuont: unknown key",
		"pollers:\n  count: two":                          `npid.yaml:2: pollers.count: "two" is not a whole number`,
		"pollers:\n  count: 2\n  count: 3":                "npid.yaml:3: pollers.count: already set on line 2",
		"pollers:\n  count: 900":                          "npid.yaml:2: pollers.count: 900 is not from",
		"pollers:\n  count: 3\n  cpus: 1-2":               "npid.yaml:2: pollers.count: is 3, but",
		"pollers:\n  cpus: [1, 1]":                        "npid.yaml:2: pollers.cpus[1]: CPU 1 is named twice",
		"pollers:\n  pool_size: 64X":                      "npid.yaml:2: pollers.pool_size: want a size",
		"pollers:\n  pool_size: 64":                       "npid.yaml:2: pollers.pool_size: 64 is not from",
		"pollers:\n  spin: 50":                            "npid.yaml:2: pollers.spin: \"50\" is not a time with its unit",
		"pollers:\n\tcount: 1":                            "npid.yaml:2: YAML is indented with spaces",
		"log:\n  level:\u00a0info\n  format: text":        "npid.yaml:2: this line has a no-break space",
		"log:\n  level:\u00a0info":                        "npid.yaml:2: this line has a no-break space",
		"```yaml\nlog: {}\n```":                           "npid.yaml:1: this line is a Markdown fence",
		"pollers: 2":                                      "npid.yaml:1: pollers: want keys with values",
		"run_dir: [a]":                                    "npid.yaml:1: run_dir: want a single value",
		"run_dir: /" + strings.Repeat("a", 100):           "npid.yaml:1: run_dir: is too long",
		"log: {}\n---\nlog: {}":                           "npid.yaml:2: a second document",
		"log: &a\n  <<: *a":                               "alias that holds itself",
		"log: {}\nlog: 'open\n":                           "npid.yaml:2:",
		"volumes:\n  layout: essiv":                       "npid.yaml:2: volumes.layout:",
		"grpc:\n  listen:\n  - unix:/a\n  - 0.0.0.0:80":   "npid.yaml:4: grpc.listen[1]: 0.0.0.0:80 is not a loopback address",
		"grpc:\n  listen: ':80'":                          "npid.yaml:2: grpc.listen[0]: :80 is not a loopback address",
		"grpc:\n  listen: example.com:80":                 "is not a loopback address",
		"grpc:\n  listen: unix:@npid":                     "abstract socket",
		"grpc:\n  listen: /run/npid.sock":                 "neither host:port nor unix:PATH",
		"grpc:\n  tls: {cert_file: a, key_file: b}":       "npid.yaml:2: grpc.tls: needs all of",
		"metrics:\n  listen: ':80'\n  pprof: true":        "npid.yaml:3: metrics.pprof:",
		"keys:\n  master_key_file: host":                  "npid.yaml:2: keys.master_key_file:",
		"qmp:\n  address: unix:/q":                        "npid.yaml:1: qmp.buses: needs at least one",
		"fabric:\n  targets:\n  - interface: a":           "npid.yaml:3: fabric.targets[0]: needs an address",
		"fabric:\n  targets:\n  - address: 192.0.2.300":   "npid.yaml:3: fabric.targets[0].address:",
		"fabric:\n  defaults:\n    tls: {}":               "npid.yaml:3: fabric.defaults.tls.key_file: is missing",
		"fabric:\n  defaults:\n    tls:\n":                "npid.yaml:3: fabric.defaults.tls.key_file: is missing",
		"fabric:\n  defaults:\n    tls: {key_file: no}":   "no such file",
		"fabric:\n  defaults:\n    tls: {key_file: host}": "npid.yaml:3: fabric.defaults.tls.key_file:",
		"fabric:\n  ports:\n  - addresses: 192.0.2.1":     "npid.yaml:3: fabric.ports[0].addresses[0]:",
	} {
		if _, err := load(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", text, err, want)
		}
	}
}

func TestAKeyInPlaceOfItsPathIsNotPrinted(t *testing.T) {
	for _, text := range []string{
		"fabric: {defaults: {auth: {host_secret_file: 'DHHC-1:00:c2VjcmV0:'}}}",
		"fabric: {defaults: {auth: {host_secret: 'DHHC-1:00:c2VjcmV0:'}}}",
		"fabric: {defaults: {tls: 'NVMeTLSkey-1:01:c2VjcmV0:'}}",
	} {
		if _, err := load(t, text); err == nil || strings.Contains(err.Error(), "c2VjcmV0") {
			t.Errorf("%q gave %v", text, err)
		}
	}
}

func TestAddressesThatNeedNoTLS(t *testing.T) {
	mustLoad(t, "grpc: {listen: ['localhost:8080', '127.0.0.1:0', '[::1]:1', 'unix:///a']}")
	mustLoad(t, "grpc: {listen: '192.0.2.1:8080', insecure_plaintext: true}")
}

func TestFlagTakesTheBlameFromTheFile(t *testing.T) {
	c, _ := parse("npid.yaml", []byte("grpc: {listen: 'unix:/a'}"))
	c.GRPC.Listen = []string{"192.0.2.1:1"}
	c.SetBy("grpc.listen", "--grpc")
	if err := c.Check(); err == nil || !strings.HasPrefix(err.Error(), "--grpc: 192.0.2.1:1") {
		t.Errorf("got %v", err)
	}
}

func TestTargetSettingsAreLayered(t *testing.T) {
	fabric := mustLoad(t, `
fabric:
  defaults:
    keep_alive_timeout: 2s
    auth: {host_secret_file: host, controller_secret_file: controller, dh_groups: [null, ffdhe2048]}
  targets:
    - {address: 192.0.2.0/24, interface: data0, data_digest: no, tls: {key_file: psk}}
    - {address: "192.0.2.7:4421", data_digest: yes, allow_declined_digests: yes}
    - {address: Array.example, hostnqn: nqn.tenant, auth: {disabled: yes}}
    - {address: 192.0.2.9, subnqn: "`+nvme.DiscoveryNQN+`", tls: {disabled: yes}}
`).Fabric
	type summary struct {
		data        tcp.DigestPolicy
		via         string
		tls, twoWay bool
		auth        bool
	}
	own := Connection{DataDigest: new(true), TLS: fabric.Targets[0].TLS}
	for _, c := range []struct {
		target remote.Target
		own    Connection
		want   summary
	}{
		{remote.Target{Address: "198.51.100.1:4420"}, Connection{}, summary{auth: true, twoWay: true}},
		{remote.Target{Address: "192.0.2.7:4420"}, Connection{}, summary{tcp.DigestOff, "data0", true, true, true}},
		{remote.Target{Address: "192.0.2.7:4421"}, Connection{}, summary{tcp.DigestPreferred, "data0", true, true, true}},
		{remote.Target{Address: "192.0.2.7:4420"}, own, summary{tcp.DigestRequired, "data0", true, true, true}},
		{remote.Target{Address: "array.example:1", HostNQN: "nqn.tenant"}, Connection{}, summary{}},
		{remote.Target{Address: "array.example:1", HostNQN: "nqn.other"}, Connection{}, summary{auth: true, twoWay: true}},
		{remote.Target{Address: "198.51.100.1:1", SubNQN: nvme.DiscoveryNQN}, own, summary{tls: true, auth: true}},
		{remote.Target{Address: "192.0.2.9:1", SubNQN: nvme.DiscoveryNQN}, own, summary{via: "data0", auth: true}},
	} {
		s := fabric.Settings(c.target, c.own)
		got := summary{s.DataDigest, s.Interface, s.TLS != nil, s.Auth != nil && s.Auth.TwoWay(), s.Auth != nil}
		if got != c.want || s.KeepAlive != 2*time.Second {
			t.Errorf("%v has %+v, want %+v", c.target, got, c.want)
		}
	}
}

func TestFoldersAndMasterKeyFromSystemd(t *testing.T) {
	credential := filepath.Join(t.TempDir(), "master-key")
	if err := os.WriteFile(credential, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("STATE_DIRECTORY", "/state:/other")
	t.Setenv("RUNTIME_DIRECTORY", "/running")
	t.Setenv("CREDENTIALS_DIRECTORY", filepath.Dir(credential))
	if c := Default(); c.StateDir != "/state" || c.GRPCAddresses()[0] != "unix:/running/npid.sock" || c.Keys.MasterKeyFile != credential {
		t.Errorf("got %+v", c)
	}
}

func FuzzParse(f *testing.F) {
	// Short seeds, because the fuzzer stops to minimize each new input, and that takes the square of its length.
	for section := range strings.SplitSeq(regexp.MustCompile(`(?m) *#.*$`).ReplaceAllString(sample(f), ""), "\n\n") {
		f.Add(section)
	}
	f.Add("fabric: {targets: [&a {address: '[::1]:1'}, {<<: [*a], tls: }]}\npollers: {cpus: [1-2, 4]}")
	f.Fuzz(func(t *testing.T, text string) {
		c, err := parse("npid.yaml", []byte(text))
		if err != nil {
			if !strings.HasPrefix(err.Error(), "npid.yaml:") {
				t.Errorf("the error does not say where: %v", err)
			}
			return
		}
		for _, target := range c.Fabric.Targets {
			target.matches(remote.Target{Address: "[::1]:1"})
		}
	})
}
