//go:build lab

package lab

import (
	"os/exec"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// ublkGuest runs everything: Linux's target, and the daemon and npihost under their packaged units.
type ublkGuest struct {
	linuxHost
	target *nvmet
}

func (u ublkGuest) attach(t *testing.T, v *nvmetVolume, flags string) {
	t.Helper()
	u.run(t, "npictl volume attach %s --device pf0vf0 --discovery 127.0.0.1:4420 --key-file /tmp/key %s", v.id, flags)
}

func ublkLink(v *nvmetVolume) string { return "/run/npihost/pf0vf0/" + v.id }

func startUblkGuest(t *testing.T) ublkGuest {
	t.Helper()
	g, err := startGuest(guestOptions{cpus: 2, systemd: true})
	must(t, err)
	t.Cleanup(g.stop)
	rig.Output(t, exec.Command("cp", rig.Program(t, "npid"), rig.Program(t, "npictl"), rig.Program(t, "npihost"),
		"../../deploy/npid.service", "../../deploy/npihost-ublk@.service", "../../deploy/sysusers.conf", g.job))
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(g.run(t, "journalctl -u npid -n 15 -o cat; journalctl -u 'npihost*' -n 40 -o cat; dmesg | tail -n 20"))
		}
	})
	u := ublkGuest{linuxHost{g}, &nvmet{guest: g, nqn: "nqn.2026-12.test:ublk"}}
	g.run(t, `cp npid npictl npihost /usr/bin; cp ./*.service /etc/systemd/system; systemd-sysusers /job/sysusers.conf
		mkdir /etc/npid; echo 'fabric: {defaults: {fence_time: 200ms}}' >/etc/npid/npid.yaml
		modprobe -a loop nvmet-tcp; mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
		systemctl start npid; npictl volume new-key /tmp/key; npictl device create pf0vf0`)
	u.target.configfs(t, `mkdir $subsystem ports/1; echo 1 >$subsystem/attr_allow_any_host; cd ports/1
		echo tcp >addr_trtype; echo ipv4 >addr_adrfam; echo 127.0.0.1 >addr_traddr; echo 4420 >addr_trsvcid`)
	u.target.listen(t, 1)
	return u
}

// TestUblk boots the newest kernel, since Debian 13's cannot resize a ublk disk.
func TestUblk(t *testing.T) {
	t.Setenv("GUEST_KERNEL", "trixie-backports")
	u := startUblkGuest(t)
	first, second := u.target.addVolume(t, 4096, 64), u.target.addVolume(t, 512, 8)
	u.attach(t, first, "--deallocate")
	const unit = "npihost-ublk@pf0vf0"
	link := ublkLink(first)
	step := func(name string, test func(t *testing.T)) {
		if !t.Run(name, test) {
			t.FailNow()
		}
	}

	step("a volume written through NVMe reads back", func(t *testing.T) {
		u.run(t, `(npihost ublk /run/npid/pf0vf0 2>&1 || true) | grep 'has no ublk.*npihost nbd'
			head -c 1M /dev/urandom >/tmp/data; npihost write /run/npid/pf0vf0 </tmp/data
			timeout 60 systemctl start %s; timeout 30 cmp -n 1M /tmp/data %s`, unit, link)
	})
	disk := u.run(t, "readlink %s", link)

	step("discard and write zeroes", func(t *testing.T) {
		u.run(t, `blkdiscard -z -o 4K -l 256K %[1]s; cmp -n 4K /tmp/data %[1]s; cmp -i 4K -n 256K /dev/zero %[1]s; cmp -i 260K -n 764K /tmp/data %[1]s
			sync %[2]s; [ $(stat -c %%b %[3]s) -ge 2048 ]; blkdiscard %[1]s; [ $(stat -c %%b %[3]s) = 0 ]
			cd /sys/block/$(basename %[1]s)/queue; [ "$(cat fua write_cache logical_block_size | xargs)" = '1 write back 4096' ]`, disk, first.disk, first.file)
	})

	step("ext4 survives the end of either process", func(t *testing.T) {
		u.run(t, "mkfs.ext4 -qF %[1]s; mkdir /tmp/fs; mount %[1]s /tmp/fs; cp /tmp/data /tmp/fs", link)
		wait := u.start(t, `%s --filename=/tmp/fs/fio --rw=randwrite --bssplit=4k/90:160k/10 --size=4m --fsync=16 --verify_backlog=16 \
				--time_based --runtime=1h --thread >/tmp/fio 2>&1 &
			echo $! >/tmp/fio.pid; wait $! || true
			cat /tmp/fio; grep -q 'terminating on signal' /tmp/fio; grep -q 'err= 0' /tmp/fio; grep -q READ: /tmp/fio`, fioVerified)
		u.until(t, "[ -s /tmp/fs/fio ]")
		u.awaitWrites(t, disk)
		for _, end := range []struct{ program, command string }{
			{"npihost", "kill -KILL $old"},
			{"npid", "kill -KILL $old"},
			{"npihost", "systemctl restart " + unit},
			{"npid", "systemctl stop npid; systemctl start npid"},
			{"npihost", "kill -KILL $old $(busybox pidof npid)"},
		} {
			t.Log(end.program, end.command)
			u.run(t, `old=$(busybox pidof %s); %s
				while [ -e /proc/$old ]; do [ $SECONDS -lt 60 ]; sleep 0.1; done`, end.program, end.command)
			u.awaitWrites(t, disk)
		}
		u.run(t, "kill -INT $(cat /tmp/fio.pid)")
		wait()
		u.run(t, "umount /tmp/fs; fsck.ext4 -fn %[1]s; mount %[1]s /tmp/fs; cmp /tmp/data /tmp/fs/data", disk)
		u.checkKernelLog(t)
	})

	step("resize", func(t *testing.T) {
		u.target.resize(t, first, 96)
		u.until(t, "[ $(blockdev --getsize64 %s) = %d ]", disk, 96<<20)
		u.run(t, "dd if=/tmp/data of=%[1]s bs=1M seek=95 oflag=direct,dsync; cmp -i 0:95M /tmp/data %[1]s", disk)
	})

	step("a read-only volume comes and goes", func(t *testing.T) {
		u.attach(t, second, "--read-only")
		u.until(t, "[ -b %s ]", ublkLink(second))
		u.run(t, `disk=$(readlink %s); [ $(blockdev --getro $disk) = 1 ]; exec 4<$disk
			npictl volume detach %s
			until [ ! -L %[1]s ] && [ ! -e $disk ]; do [ $SECONDS -lt 60 ]; sleep 0.2; done`, ublkLink(second), second.id)
	})

	step("a stop writes back and removes the disk", func(t *testing.T) {
		u.run(t, `cp /tmp/data /tmp/fs/late; timeout 60 systemctl stop %[1]s; [ $(systemctl show -P Result %[1]s) = success ]
			[ -z "$(ls /sys/class/ublk-char; ls /run/npihost/pf0vf0)" ]; umount /tmp/fs
			timeout 60 systemctl start %[1]s; mount %[2]s /tmp/fs; cmp /tmp/data /tmp/fs/late`, unit, link)
	})

	step("a successor removes the disk of a volume that has gone", func(t *testing.T) {
		u.run(t, `umount /tmp/fs; exec 4<%[3]s; pid=$(systemctl show -P MainPID %[1]s); kill -STOP $pid
			dd bs=4k count=1 iflag=direct of=/tmp/stale <&4 & reader=$!
			npictl volume detach %[2]s
			npictl volume attach %[4]s --device pf0vf0 --discovery 127.0.0.1:4420 --key-file /tmp/key
			kill -KILL $pid
			until [ -b %[5]s ] && [ ! -L %[3]s ]; do [ $SECONDS -lt 60 ]; sleep 0.2; done
			wait $reader || true; [ ! -s /tmp/stale ]`, unit, first.id, link, second.id, ublkLink(second))
	})
}
