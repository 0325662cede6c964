package npictl

import (
	"strings"
	"testing"
)

func TestCompressIsExportedAndApplied(t *testing.T) {
	const attach = "volume attach $V1 -d pf0vf1 --discovery $TARGET --compress"
	r := newRig(t)
	r.expect("device create pf0vf1", 0)
	r.expect(attach, 2, "--compress needs --key-file")
	r.expect(attach+" --key-file $DIR/key", 0, "AES-128-XTS, compressed")
	exported := r.output("export")
	r.write("card.yaml", exported)
	r.wipe()
	r.expect(apply, 0)
	r.expect("volume show $V1", 0, "compressed")
	r.write("card.yaml", strings.Replace(exported, "compress: true", "compress: false", 1))
	r.expect(apply, 1, "compress of volume $V1 cannot change in place")
}

func TestCompressWithLUKS(t *testing.T) {
	const second = " --discovery $TARGET --luks2 --passphrase-file $DIR/two"
	r := newLUKSRig(t)
	r.expect("volume move $V1 --to $V2"+second+" --format --random-passphrase --compress --wait", 0, "compressed")
	r.expect("volume rekey $V1 --passphrase-file $DIR/two", 1, "cannot be rekeyed in place")
	r.expect("volume add-passphrase $V1 --passphrase-file $DIR/two --new-passphrase-file $DIR/one --random-passphrase", 0)
	r.expect("volume detach $V1", 0)
	r.expect(attachLUKS+"one --compress", 1, "has blocks of 512 bytes, and compress needs 4096")
	r.expect("volume attach $V2 -d pf0vf1"+second, 1, "says that it is compressed")
	r.expect("volume attach $V2 -d pf0vf1"+second+" --compress", 0, "compressed")
}
