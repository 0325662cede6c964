package npictl

import (
	"testing"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/host"
)

// writeThrough fails the test unless the host of pf0vf1 can write the start of its volume.
func (r *rig) writeThrough(data []byte) {
	r.Helper()
	controller, err := host.Open(r.Context(), r.expand("$DIR/pf0vf1/cntrl"), host.Options{})
	r.must(err)
	defer controller.Abandon()
	disk, err := controller.OpenDisk(r.Context(), 1)
	r.must(err)
	r.must(disk.WriteAt(r.Context(), data, 0))
	r.must(controller.Shutdown(r.Context()))
}

// secondCard returns a daemon with a device, and the start of a line that attaches the first one's volume there.
func (r *rig) secondCard(t *testing.T) (second *rig, attach string) {
	second = newRig(t)
	second.expect("device create pf0vf1", 0)
	return second, r.expand("volume attach $V1 -d pf0vf1 --discovery $TARGET --exclusive ")
}

func TestATakeoverThatIsRefusedLeavesTheHolderAlone(t *testing.T) {
	first := newRig(t)
	first.expect("device create pf0vf1", 0)
	first.expect("volume attach $V1 -d pf0vf1 --discovery $TARGET --exclusive", 0)
	data := make([]byte, 4096)
	copy(data[510:], "\x55\xaa") // a partition table, in plaintext
	first.writeThrough(data)

	second, attach := first.secondCard(t)
	second.config.Volumes.ContentCheck = config.ContentRefuse
	second.restart()
	second.expect(attach+"--take-over --key-file $DIR/key", exitFailed, "content_check")
	first.writeThrough(data)
	second.write("passphrase", "secret")
	second.expect(attach+"--take-over --luks2 --passphrase-file $DIR/passphrase", exitFailed, "header")
	second.expect(attach+"--incoming --luks2 --format --passphrase-file $DIR/passphrase", exitFailed, "cannot go with format")
	clear(data)
	first.writeThrough(data)
	second.expect(attach+"--take-over --key-file $DIR/key", 0)
	second.writeThrough(data)
}

func TestATakeoverOfAnIncomingVolumeIsNotReportedAsDone(t *testing.T) {
	first := newRig(t)
	first.expect("device create pf0vf1", 0)
	first.expect("volume attach $V1 -d pf0vf1 --discovery $TARGET --exclusive", 0)
	second, attach := first.secondCard(t)
	second.expect(attach+"--incoming", 0)
	second.restart()
	second.expect(attach+"--incoming", 0)
	second.expect(attach+"--take-over", exitFailed, "still with another card")
	second.expect("volume detach $V1", 0)
	first.writeThrough(make([]byte, 4096))
}

func TestATakeoverWithTheWrongPassphraseLeavesTheHolderAlone(t *testing.T) {
	first := newLUKSRig(t)
	first.expect("volume detach $V1", 0)
	first.expect(attachLUKS+"one --exclusive", 0)
	second, attach := first.secondCard(t)
	attach += first.expand("--take-over --luks2 --passphrase-file $DIR/")
	data := make([]byte, 4096)
	second.expect(attach+"two", exitFailed, "opens no keyslot")
	first.writeThrough(data)
	second.expect(attach+"two --format", exitFailed, "header already")
	first.writeThrough(data)
	second.expect(attach+"one", 0)
	second.writeThrough(data)
}

func TestATakeoverCarriesOnTheHoldersRekey(t *testing.T) {
	first := newLUKSRig(t)
	first.expect("volume detach $V1", 0)
	first.expect(attachLUKS+"one --exclusive", 0)
	first.expect("volume rekey $V1 --passphrase-file $DIR/one --rate 1", 0)
	second, attach := first.secondCard(t)
	second.expect(attach+first.expand("--take-over --luks2 --passphrase-file $DIR/one"), 0)
	second.await("volume list", 0, "online 1 MiB")
	second.writeThrough(make([]byte, 4096))
}
