//go:build lab

package lab

import (
	"os/exec"
	"strconv"
	"testing"
)

// TestPackageUnderSystemd installs the .deb on a Debian whose first process is systemd.
func TestPackageUnderSystemd(t *testing.T) {
	g, err := startGuest(guestOptions{cpus: 2, systemd: true})
	must(t, err)
	t.Cleanup(g.stop)
	if output, err := exec.Command("make", "-C", "../..", "packages", "ARCHES=amd64", "FORMATS=deb", "PACKAGE_DIR="+g.job).CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(g.run(t, "journalctl -u npid --no-pager -n 60; tail /tmp/*.log || true"))
		}
	})

	g.run(t, "dpkg -i npid_*.deb; setpriv --reuid=nobody --regid=nogroup --clear-groups npid demo")
	g.run(t, "systemctl start npid")
	if user := g.run(t, "stat -c %%U /proc/$(systemctl show -P MainPID npid)/"); user != "npid" {
		t.Errorf("the daemon runs as %s", user)
	}

	const volumeID = "11111111-2222-4333-8444-555555555555"
	g.run(t, `npid target --namespace size=32M,uuid=%[1]s >/tmp/target.log 2>&1 &
		npictl volume new-key /tmp/key
		npictl device create pf0vf0
		until grep -q %[1]s /tmp/target.log; do sleep 0.2; done
		npictl volume attach %[1]s --device pf0vf0 --discovery 127.0.0.1:4420 --key-file /tmp/key
		npictl qos set pf0vf0 --total-iops 40 # which leaves the guest time for dpkg`, volumeID)
	stored := g.run(t, "systemctl show -P NFileDescriptorStore npid")

	// Any member of the group may be a host.
	verified := g.start(t, `setpriv --reuid=nobody --regid=npid --clear-groups npihost verify /run/npid/pf0vf0 --duration 0 --max-size 32K --length 512K &
		echo $! >/tmp/verify.pid; wait $!`)
	const awaitIO = `count() { busybox wget -qO- 127.0.0.1:9464/metrics | sed -n 's/^npid_volume_operations_total.*op="write".*} //p'; }
		until [ "$(count)" -gt 40 ]; do [ $SECONDS -lt 90 ]; sleep 0.5; done`
	g.run(t, awaitIO)
	for _, replace := range []string{
		"systemctl restart npid",
		"systemctl reload npid",
		"systemctl kill --signal=STOP npid", // for the watchdog
		"systemctl kill --signal=KILL npid",
		"dpkg -i npid_*.deb",
	} {
		old := g.run(t, "systemctl show -P MainPID npid")
		g.run(t, "%s", replace)
		g.until(t, `[ "$(systemctl show -P SubState npid)" = running ] && [ $(systemctl show -P MainPID npid) != %s ]`, old)
		g.run(t, awaitIO)
	}

	// A secret that only root can read refuses a reload and an upgrade, and a restart falls back.
	running := g.run(t, "systemctl show -P MainPID npid")
	g.run(t, `cp /etc/npid/npid.yaml /tmp/good.yaml
		(umask 077; echo DHHC-1:00:aGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGicgrbe: >/etc/npid/secret)
		echo 'fabric: {defaults: {auth: {host_secret_file: secret}}}' >/etc/npid/npid.yaml
		(npid check-config 2>&1 || true) | grep 'permission denied'
		if systemctl reload npid; then exit 1; fi
		/var/lib/dpkg/info/npid.postinst configure 2>&1 | grep 'not restarted'
		[ $(systemctl show -P MainPID npid) = %s ]
		systemctl restart npid
		(npictl status || true) | grep 'last good'
		cp /tmp/good.yaml /etc/npid/npid.yaml`, running)
	g.run(t, awaitIO)

	// A program that cannot start is retried every 2 s, and the descriptors wait for one that can.
	failures := g.run(t, `mv /usr/bin/npid /usr/bin/npid.good
		printf '#!/bin/sh
echo >>/run/npid/failures; exit 1
' >/usr/bin/npid; chmod +x /usr/bin/npid
		systemctl restart npid 2>/dev/null || true
		sleep 5; mv /usr/bin/npid.good /usr/bin/npid; wc -l </run/npid/failures`)
	if count, _ := strconv.Atoi(failures); count < 1 || count > 5 {
		t.Errorf("%s starts failed in about 7 s", failures)
	}
	g.until(t, "systemctl --quiet is-active npid")
	g.run(t, awaitIO)
	g.run(t, "systemctl show -P Before npid | grep libvirtd.service | grep virtqemud.service | grep libvirt-guests.service")
	t.Log(g.run(t, "systemctl --version | sed -n 1p"), "with", failures, "failed starts")

	g.run(t, "kill $(cat /tmp/verify.pid)")
	t.Log(verified())
	g.until(t, "[ $(systemctl show -P NFileDescriptorStore npid) = %s ]", stored)

	g.run(t, "systemctl stop npid")
	if got := g.run(t, "echo $(systemctl show -P Result npid) $(systemctl show -P NFileDescriptorStore npid)"); got != "success 0" {
		t.Errorf("after a stop, the result and the number of stored descriptors are %q", got)
	}
}
