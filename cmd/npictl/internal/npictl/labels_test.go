package npictl

import (
	"slices"
	"strings"
	"testing"
)

func (r *rig) restart() {
	r.must(r.daemon.Close())
	r.start()
}

func TestLabelsSelectAndSurviveARestart(t *testing.T) {
	r := newRig(t)
	r.expect("device create pf0vf1 --label tenant=blue", 0)
	r.expect("device create pf0vf2 --label tenant=red --label rack=7", 0)
	r.expect("volume attach $V1 -d pf0vf1 --discovery $TARGET --label tier=gold", 0)
	r.expect("volume attach $V2 -d pf0vf2 --discovery $TARGET", 0)
	r.expect("label $V2 tenant=blue tier=test", 0, "tenant=blue, tier=test")
	r.expect("label pf0vf2 rack-", 0, "pf0vf2: tenant=red.")
	r.expect("label pf0vf2 a,b=c", exitFailed, "must start with a letter")
	r.expect("label pf0vf2 rack", exitUsage)
	r.expect("device list --selector=", exitUsage)
	r.restart()
	for line, want := range map[string][]string{
		"device list -l tenant=blue":            {"pf0vf1"},
		"device list -l tenant!=blue,!rack":     {"pf0vf2"},
		"device list -l rack":                   nil,
		"volume list -l tenant=blue":            {"pf0vf1", "pf0vf2"},
		"volume list -l tenant=blue,tier!=test": {"pf0vf1"},
	} {
		_, out := r.run(line)
		for _, device := range []string{"pf0vf1", "pf0vf2"} {
			if strings.Contains(out, device) != slices.Contains(want, device) {
				t.Errorf("%s: want only %v", line, want)
			}
		}
	}
}

func TestChosenNamesAreKeptApart(t *testing.T) {
	const nqn = "nqn.2026-01.com.example:disk"
	r := newRig(t)
	for range 2 {
		r.expect("device create pf0vf1 --serial S1 --nqn "+nqn, 0)
	}
	r.expect("device show pf0vf1", 0, "Serial: S1", "NQN: "+nqn)
	r.expect("device create pf0vf2 --serial S1", exitFailed, "device pf0vf1 has S1")
	r.expect("device create pf0vf2 --nqn "+nqn, exitFailed, "device pf0vf1 has "+nqn)
	r.expect("device create "+nqn+" --listen 127.0.0.1:0", exitFailed, "device pf0vf1 has "+nqn)
	r.expect("device create pf0vf2 --serial 123456789012345678901", exitFailed, "up to 20")
	r.expect("volume attach $V1 -d pf0vf1 --discovery $TARGET --nsid 7", 0, "namespace 7")
	r.expect("volume attach $V2 -d pf0vf1 --discovery $TARGET --nsid 7", exitFailed, "has NSID 7")
}

func TestDiscoverAndAttachByOtherNames(t *testing.T) {
	r := newRig(t)
	r.expect("device create pf0vf1", 0)
	r.expect("volume attach 6f1c0a52-3b7e-4d19-9a44-0c5e8d2b7f31 -d pf0vf1 --discovery $TARGET", exitFailed, "volume not found", "$V1 (NSID 1), $V2 (NSID 2)")
	r.expect("volume attach -d pf0vf1 --discovery $TARGET --subnqn $NQN --remote-nsid 3", exitFailed, "volume not found", "$V1 (NSID 1)")
	r.expect("volume attach eui.0011223344556677 -d pf0vf1 --discovery $TARGET", exitFailed, "volume not found", "$V1 (NSID 1)")
	r.expect("volume attach -d pf0vf1 --discovery $TARGET --remote-nsid 2", exitFailed, "subnqn")
	for range 2 {
		r.expect("volume attach -d pf0vf1 --path $TARGET --subnqn $NQN --remote-nsid 2", 0, "$V2 is namespace 1")
	}
	r.expect("discover $TARGET", 0, "Subsystem: $NQN", "$TARGET", "1 $V1 8 MiB", "2 $V2 8 MiB", "attached to pf0vf1")
	r.expect("discover $TARGET --direct --subnqn $NQN", 0, "1 $V1 8 MiB")
	r.expect("discover $TARGET --subnqn nqn.2026-01.com.example:none", exitFailed, "does not list")
	r.expect("volume attach uuid.$V1 -d pf0vf1 --discovery $TARGET", 0, "$V1 is namespace 2")
	r.expect("volume attach eui."+strings.ReplaceAll(r.expand("$V1"), "-", "")+" -d pf0vf1 --discovery $TARGET", 0, "$V1 is namespace 2")
}
