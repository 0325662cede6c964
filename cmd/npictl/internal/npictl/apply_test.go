package npictl

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const cardFile = `devices:
  - pcie: {virtual_id: 1}
    serial: CARD1
    labels: {tenant: blue}
    limits: {total_iops: 50000}
    volumes:
      - id: $V1
        nsid: 4
        connection: {discovery: ["$TARGET"]}
        encryption: {key_file: key}
  - tcp: {subnqn: "nqn.2026-01.com.example:vm", listeners: ["127.0.0.1:0"]}
    volumes:
      - id: nsid.2
        connection: {paths: ["$TARGET"], subnqn: "$NQN"}
`

// output returns what a command prints on standard output, as it is.
func (r *rig) output(line string) string {
	r.Helper()
	var out, problems bytes.Buffer
	if Run(r.Context(), r.args(line), nil, &out, &problems) != 0 {
		r.Fatalf("npictl %s: %s", line, &problems)
	}
	return out.String()
}

// card writes cardFile with pairs of replacements.
func (r *rig) card(changes ...string) {
	r.write("card.yaml", r.expand(strings.NewReplacer(changes...).Replace(cardFile)))
}

func (r *rig) wipe() {
	r.must(r.daemon.Close())
	r.must(os.RemoveAll(r.config.StateDir))
	r.start()
}

const apply = "apply -f $DIR/card.yaml"

func TestExportWipeAndApplyGivesTheSameDisks(t *testing.T) {
	r := newRig(t)
	r.provision()
	r.expect("volume attach $V2 -d pf0vf1 --path $TARGET --subnqn $NQN --nsid 9 --label tier=gold --multipath round-robin", 0)
	r.expect("qos set $V1 --write-iops 20k", 0)
	data := bytes.Repeat([]byte("npid"), 2048)
	visit := func(write bool) (names string) {
		controller, err := host.Open(r.Context(), r.expand("$DIR/pf0vf1/cntrl"), host.Options{})
		r.must(err)
		defer controller.Abandon()
		ids, err := controller.ActiveNamespaces(r.Context())
		r.must(err)
		for _, nsid := range ids {
			disk, err := controller.OpenDisk(r.Context(), nsid)
			r.must(err)
			want, got := append([]byte{byte(nsid)}, data[1:]...), make([]byte, len(data))
			if write {
				r.must(disk.WriteAt(r.Context(), want, 1<<20))
			}
			if r.must(disk.ReadAt(r.Context(), got, 1<<20)); !bytes.Equal(got, want) {
				t.Errorf("namespace %d has other data", nsid)
			}
			names += fmt.Sprintf("%d=%x ", nsid, disk.UUID)
		}
		if len(ids) != 2 {
			t.Errorf("the host has the namespaces %v", ids)
		}
		r.must(controller.Shutdown(r.Context()))
		return fmt.Sprintf("%s%q %q", names, controller.Identity().SN, bytes.Trim(controller.Identity().SUBNQN[:], "\x00"))
	}
	names, exported := visit(true), r.output("export")
	if !strings.Contains(exported, r.expand("key_file: $DIR/key")) || strings.Contains(exported, keyHex[:32]) {
		t.Fatalf("want the key's file, and not the key:\n%s", exported)
	}
	r.write("card.yaml", exported)
	r.expect(apply, 0, "Nothing to change")

	r.wipe()
	r.write("key", strings.ToUpper(keyHex[32:]+keyHex[:32]))
	r.expect(apply, exitFailed, "check value", "Nothing was changed")
	r.write("key", keyHex)
	r.expect(apply, 0, "Made 4 changes")
	r.expect(apply, 0, "Nothing to change")
	if now := visit(false); now != names {
		t.Errorf("the host saw %s, and now %s", names, now)
	}
	if again := r.output("export"); again != exported {
		t.Errorf("the export was\n%s\nand is now\n%s", exported, again)
	}
}

func TestApplyChangesInPlaceAndPrunesOnlyWhenTold(t *testing.T) {
	r := newRig(t)
	r.card()
	r.expect(apply+" --dry-run", 0, "create device pf0vf1", "attach volume $V2", "Would make 5 changes")
	if got := r.output("export"); got != "devices: []\n" {
		t.Fatalf("a dry run made %s", got)
	}
	r.expect(apply, 0, "Made 5 changes")
	r.expect(apply, 0, "Nothing to change")

	r.card("tenant: blue", "rack: 7", "total_iops", "read_iops", `discovery: ["$TARGET"]`, `paths: ["$TARGET"], subnqn: "$NQN", multipath: round-robin`,
		`:0"]`, `:0"], allow_any_host: true`)
	r.expect(apply, 0, "connection.discovery, connection.paths, connection.multipath", "tcp.allow_any_host", "Made 4 changes")
	r.expect(apply, 0, "Nothing to change")
	r.expect("device show pf0vf1", 0, "Labels: rack=7\n", "Limits: read 50k IOPS\n")

	before := r.output("export")
	for _, c := range [][3]string{
		{"nsid: 4", "nsid: 5", "line 8: nsid of volume $V1 cannot change in place"},
		{"encryption: {key_file: key}", "", "encryption of volume $V1 cannot change in place"},
		{"key_file: key", "key_file: key, layout: spdk-software", "line 10: encryption.layout"},
		{"CARD1", "CARD2", "line 3: serial of device pf0vf1 cannot change"},
		{"virtual_id: 1", "virtual_id: 2", "line 7: volume $V1 is on device pf0vf1"},
	} {
		r.card(c[0], c[1])
		r.expect(apply+" --prune", exitFailed, c[2])
	}
	if r.output("export") != before {
		t.Error("a refused file changed something")
	}

	r.write("card.yaml", "devices: []")
	r.expect(apply, 0, "Keeping volume $V1", "Nothing to change")
	r.expect(apply+" --prune -l rack=7", 0, "detach volume $V1", "delete device pf0vf1", "Made 2 changes")
	r.expect("volume show $V2", 0)
}

func TestFileWithAMistakeChangesNothing(t *testing.T) {
	r := newRig(t)
	r.write("bad", "not a key")
	for _, c := range [][3]string{
		{"nsid.2", "6f1c0a52-3b7e-4d19-9a44-0c5e8d2b7f31", "card.yaml: line 13: look for volume"},
		{"nsid.2", "nsid.1", "line 13: volume $V1 is at line 7 too"},
		{"127.0.0.1:0", "localhost", `line 11: tcp.listeners: "localhost" is not ip:port`},
		{`paths: ["$TARGET"]`, `paths: ["a b"]`, "line 14: connection.paths"},
		{"nsid: 4", "nsid: 4000", "line 8: nsid: the highest is"},
		{"key_file: key", "key_file: absent", "line 10: encryption.key_file: open $DIR/absent"},
		{"key_file: key", "key_file: bad", "line 10: encryption.key_file: want 32 or 64 bytes"},
		{"{key_file: key}", "", "line 10: encryption.key"},
		{"tenant: blue", "a b: c", "line 4: labels"},
		{"  - tcp", "  - serial: CARD1\n    tcp", "line 11: the serial number CARD1 is at line 3 too"},
	} {
		r.card(c[0], c[1])
		r.expect(apply, exitFailed, c[2], "Nothing was changed")
	}
	r.card()
	r.expect(apply+" --format $V1", exitFailed, "line 10: --format needs encryption.luks2")
	if got := r.output("export"); got != "devices: []\n" {
		t.Errorf("mistakes made %s", got)
	}
}

func TestExportOfAKeyThatHadNoFile(t *testing.T) {
	r := newRig(t)
	r.stdin = keyHex
	r.expect("device create pf0vf1", 0)
	r.expect("volume attach $V1 -d pf0vf1 --discovery $TARGET --key-file - --key-storage none", 0)
	r.expect("export", 0, "warning: no file is known", "key_file: keys/$V1.key")
	r.write("card.yaml", r.output("export"))
	r.expect(apply, 0, "could not be attached again", "Nothing to change")
	r.restart()
	r.expect(apply, 0, "stays locked")
	r.must(os.Mkdir(r.expand("$DIR/keys"), 0o700))
	r.write(r.expand("keys/$V1.key"), keyHex)
	r.expect(apply, 0, "unlock volume $V1")
	r.expect(apply, 0, "Nothing to change")
	r.expect("export", 0, "key_file: $DIR/keys/$V1.key")
}

func TestEverySecretCanComeFromAFile(t *testing.T) {
	var walk func(message protoreflect.MessageDescriptor, parent string)
	walk = func(message protoreflect.MessageDescriptor, parent string) {
		for i := range message.Fields().Len() {
			field := message.Fields().Get(i)
			path := parent + string(field.Name())
			secret, _ := field.Options().(interface{ GetDebugRedact() bool })
			switch {
			case secretFlags[path] != "":
				if _, err := readSecret(path, t.TempDir()+"/absent"); !os.IsNotExist(err) {
					t.Errorf("%s: %v", path, err)
				}
			case secret.GetDebugRedact():
				t.Errorf("apply cannot read %s; add it to secretFlags and readSecret, and to the model's describeSecrets", path)
			case field.Message() != nil:
				walk(field.Message(), path+".")
			}
		}
	}
	walk(new(npidv1.VolumeSpec).ProtoReflect().Descriptor(), "")
}

func TestApplyChangesSecretsAndReplacesAVolume(t *testing.T) {
	r := newRig(t)
	r.write("chap", daemontest.HostSecret)
	apply := func(id, authentication, flags string, code int, want string) {
		t.Helper()
		r.write("card.yaml", r.expand(`devices: [{pcie: {}, volumes: [{id: `+id+`, nsid: 1, connection: {discovery: ["$TARGET"], `+authentication+`}}]}]`))
		if r.expect(apply+flags, code, want); code == 0 {
			r.expect(apply, 0, "Nothing to change")
		}
	}
	apply("$V1", "", "", 0, "Made 2 changes")
	apply("$V1", "authentication: {host_secret_file: chap}", "", 0, "its secrets for the target")
	r.write("chap", "DHHC-1:00:"+fabricKeyBody+":")
	apply("$V1", "authentication: {host_secret_file: chap}", "", 0, "its secrets for the target")
	r.expect("export", 0, "host_secret_file: $DIR/chap")
	apply("$V1", "", "", 0, "remove its secrets")
	apply("$V2", "", "", exitFailed, "volume $V1 has this nsid, and is not being removed")
	apply("$V2", "", " --prune", 0, "1. detach volume $V1 from pf0vf0\n 2. attach volume $V2")
}

func TestTakeOverIsAskedForAndNotRepeated(t *testing.T) {
	first := newRig(t)
	first.expect("device create pf0vf0", 0)
	first.expect("volume attach $V1 -d pf0vf0 --discovery $TARGET --exclusive", 0)
	first.write("card.yaml", first.output("export"))
	first.expect(apply, 0, "Nothing to change")

	second, line := newRig(t), first.expand(apply)
	second.expect(line, exitFailed, "Step 2 failed")
	second.expect(line+first.expand(" --take-over $V1"), 0, "with --take-over", "Made 1 change")
	second.expect(line+first.expand(" --take-over $V1"), 0, "--take-over does nothing", "Nothing to change")
	if text := second.output("export"); !strings.Contains(text, "exclusive: true") || strings.Contains(text, "take_over") {
		t.Errorf("after the takeover the export is\n%s", text)
	}
}
