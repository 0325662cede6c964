package npictl

import "testing"

func TestSettingsThatTroubleAHostWarn(t *testing.T) {
	r := newRig(t)
	r.provision()
	r.expect("qos set $V1 --write-bandwidth 1MiB", 0, "warning", "take 128 s", "write 120 to", "nvme_core.io_timeout=256")
	r.expect("device create pf0vf7 --max-queues 1 --no-shadow-doorbells --max-outage 1h", 0, "warning: UEFI")
	r.expect("qos set pf0vf7 --total-iops 10", 0, "warning", "take 102 s")
	r.expect("device create pf0vf7 --max-outage 60m", 0)
	r.expect("device create pf0vf7 --max-outage 0", 1, "another")
	r.expect("device create pf0vf8 --max-outage 7h", 1, "the most is 21600")
	r.expect("device create pf0vf8 --max-outage -1s", 2, "negative")
}
