package npictl

import (
	"encoding/binary"
	"net"
	"os"
	"strings"
	"testing"
	"unicode/utf16"
)

// savedForms are ways in which editors save the same text.
var savedForms = map[string]func(string) string{
	"CRLF":          func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
	"CR":            func(s string) string { return strings.ReplaceAll(s, "\n", "\r") },
	"BOM":           func(s string) string { return "\ufeff" + s },
	"spaces":        func(s string) string { return strings.ReplaceAll(s, "\n", " \t\n") + "\n\n" },
	"no last break": strings.TrimSpace,
	"UTF-16": func(s string) string {
		wide, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+s)))
		return string(wide)
	},
}

func (r *rig) withTarget(text string) string {
	host, port, err := net.SplitHostPort(r.target.Address())
	r.must(err)
	return r.expand(strings.NewReplacer("$HOST", host, "$PORT", port).Replace(text))
}

func (r *rig) expectSameInEveryForm(line string, files map[string]string) {
	for name, text := range files {
		r.write(name, r.withTarget(text))
	}
	want := r.output(line)
	for form, save := range savedForms {
		for name, text := range files {
			r.write(name, save(r.withTarget(text)))
		}
		if got := r.output(line); got != want {
			r.Errorf("with %s, got\n%s", form, got)
		}
	}
	r.write("card.yaml", want)
}

func TestImportFromSPDK(t *testing.T) {
	const line = "import spdk $DIR/spdk.json --key-dir $DIR/keys"
	r := newRig(t)
	saved, err := os.ReadFile("testdata/spdk.json")
	r.must(err)
	r.expectSameInEveryForm(line, map[string]string{"spdk.json": string(saved)})
	r.expect(line, 0, "key_file: $DIR/keys/___key0.key", "Malloc0 is not a namespace", "controller Spare is not carried",
		"example:keyed of nqn.2026-01.com.example:net is not carried", "gets a new serial number", "not carried: accel_set_options, bdev_malloc_create")
	r.expect("import spdk $DIR/spdk.json", exitUsage, "give --key-dir")
	r.expect(apply, 0)
	r.expect(apply, 0, "Nothing to change")
	r.expect("device show pf0vf0", 0, "Serial: VM1", "NQN: nqn.2026-01.com.example:vm")
	r.expect("device show nqn.2026-01.com.example:net", 0, "Hosts: nqn.2026-01.com.example:open\n", "$V2")
	r.expect("volume show $V1", 0, "pf0vf0, namespace 3", "layout spdk-software", "total 20k IOPS, write 100 MiB/s", "least-queue-depth", "example:card")
	r.expect("volume unlock $V1 --key-file $DIR/key", 0) // It would refuse halves in the other order.

	for _, c := range [][3]string{
		{"accel_set_options", "mlx5_scan_accel_module", "give --layout"},
		{"SIMPLE_LBA", "INCR_512_FULL_LBA", "layout: incr-512-full-lba"},
		{`"TCP"`, `" TCP "`, "path of Nvme0 to 127.0.0.1 is not carried"},
		{"AES_XTS", "AES_CBC", "npid has only AES-XTS"},
		{`"Nvme0n2"`, `"Sparen2"`, "host_secret_file: /etc/spdk/chap"},
		{`"Nvme0n2"`, `"Nvme0n2", "no_auto_visible": true`, "only some hosts may see it"},
		{`"secure_channel": false`, `"secure_channel": true`, "no listener that npid offers"},
		{`"bdev_wait_for_examine"`, `"vhost_create_blk_controller", "params": {"ctrlr": "v0", "dev_name": "Sparen1"}`, "virtio_blk"},
	} {
		r.write("spdk.json", r.withTarget(strings.Replace(string(saved), c[0], c[1], 1)))
		r.expect(line, 0, c[2])
	}
	for text, want := range map[string]string{
		"{\n\"subsystems\": [,]}": "line 2: this is not JSON", "{}": "not from SPDK", "[]": "wrong kind",
		"```json\n{}": "line 1: this is not JSON", "": "unexpected end", `{"subsystems": []}`: "nothing that can be carried",
		strings.Replace(string(saved), "20000", `"20000"`, 1): "parameters of bdev_set_qos_limit",
	} {
		r.write("spdk.json", text)
		r.expect(line, exitFailed, want)
	}
}

func TestImportFromNVMeCLI(t *testing.T) {
	const line = "import nvme-cli $DIR --key-dir $DIR/keys"
	r := newRig(t)
	r.expect(line, exitFailed, "neither discovery.conf nor config.json")
	r.expectSameInEveryForm(line, map[string]string{
		"hostnqn":        "nqn.2026-01.com.example:host\n",
		"hostid":         "6f1c0a52-3b7e-4d19-9a44-0c5e8d2b7f31\n",
		"discovery.conf": "# the array\n-t tcp -a $HOST --trsvcid=$PORT -l -1 --data-digest\n--transport=rdma --traddr=127.0.0.1\n",
	})
	r.expect(line, 0, "id: $V1", "id: $V2", "hostnqn: nqn.2026-01.com.example:host", "data_digest: true",
		"line 3 of discovery.conf is not carried", "options are not carried: l", "host id 6f1c0a52")
	r.expect(apply, 0, "Made 3 changes")

	const config = `[{"hostnqn": "nqn.2026-01.com.example:other", "dhchap_key": "DHHC-1:00:` + fabricKeyBody + `:",
"subsystems": [{"nqn": "$NQN", "ports": [{"transport": "tcp", "traddr": "$HOST", "trsvcid": "$PORT", "queue_size": 64}]}]}]
`
	r.expectSameInEveryForm(line, map[string]string{"config.json": config})
	r.expect(line, 0, "paths:", "hostnqn: nqn.2026-01.com.example:other", "host_secret_file: $DIR/keys/", "not carried: queue_size")
	r.write("config.json", r.withTarget(strings.Replace(config, `"queue_size": 64`, `"tls": true`, 1)))
	r.expect(line, 0, "its TLS key is in the kernel's keyring")
	r.write("discovery.conf", "")
	r.expect(line, exitFailed, "keyring", "nothing that can be carried")
	r.write("discovery.conf", "\nnvme connect-all -t tcp")
	r.expect(line, exitFailed, "discovery.conf: line 2: word 1 is not an option")
}
