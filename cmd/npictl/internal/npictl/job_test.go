package npictl

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/npid-project/npid/internal/control/keyservice"
	"github.com/npid-project/npid/internal/target"
)

const attachLUKS = "volume attach $V1 -d pf0vf1 --discovery $TARGET --luks2 --passphrase-file $DIR/"

func newLUKSRig(t *testing.T, change ...func(*rig)) *rig {
	r := newRig(t, append(change, func(r *rig) {
		r.must(r.target.Close())
		var err error
		r.target, err = target.Start(target.Config{Namespaces: []target.Namespace{{Bytes: 17 << 20, BlockBytes: 512}, {Bytes: 18 << 20}}})
		r.must(err)
	})...)
	r.write("one", "the first secret")
	r.write("typed", "the first secret\n")
	r.write("two", "the second secret")
	r.expect("device create pf0vf1", 0)
	r.expect(attachLUKS+"one", 1, "there is no LUKS header")
	r.expect(attachLUKS+"one --format --sector-size 4096 --random-passphrase", 0, "1 MiB, AES-256-XTS")
	return r
}

func TestLUKSPassphrases(t *testing.T) {
	r := newLUKSRig(t)
	r.expect("volume show $V1", 0, "256 blocks of 4096 bytes", "LUKS2")
	r.expect(attachLUKS+"one", 0)
	r.expect(attachLUKS+"typed", 1, "opens no keyslot", "line break")
	r.expect("volume add-passphrase $V1 --passphrase-file $DIR/one --new-passphrase-file $DIR/two --random-passphrase", 0)
	r.expect("volume rekey $V1 --passphrase-file $DIR/one", 1, "passphrases of 1 keyslots were not given")
	r.expect("volume rekey $V1 --passphrase-file $DIR/one --passphrase-file $DIR/two --wait", 0, "The rekey of volume $V1 has ended")
	r.expect("volume remove-passphrase $V1 --passphrase-file $DIR/one", 0)
	r.expect("volume remove-passphrase $V1 --passphrase-file $DIR/two", 1, "last passphrase")
	r.expect("volume detach $V1", 0)
	r.expect(attachLUKS+"two --format", 1, "header already")
	r.expect(attachLUKS+"one", 1, "opens no keyslot")
	r.expect(attachLUKS+"two", 0)
	state, err := os.ReadFile(filepath.Join(r.config.StateDir, "state.db"))
	if r.must(err); bytes.Contains(state, []byte("second secret")) || bytes.Contains(state, []byte(`"passphrase"`)) {
		t.Error("the state file has a passphrase")
	}
}

func TestRekeyOutlastsADetach(t *testing.T) {
	r := newLUKSRig(t)
	r.expect("volume rekey $V1 --passphrase-file $DIR/one --rate 1", 0, "rekey, running")
	r.await("volume list", 0, "rekey 6%")
	r.expect("volume pause $V1", 0, "paused, 64 KiB of 1 MiB")
	r.expect("volume cancel-move $V1", 1, "only paused")
	r.expect("volume move $V1 --to $V2 --discovery $TARGET", 1, "under way")
	r.expect("volume detach $V1", 0)
	r.expect(attachLUKS+"one --read-only", 1, "re-encryption is under way")
	r.expect(attachLUKS+"one", 1, "--resume-rekey")
	r.expect(attachLUKS+"one --resume-rekey", 0)
	r.await("volume list", 0, "online 1 MiB")
}

func TestMoveCancelAndSwitch(t *testing.T) {
	const move = "volume move $V1 --to $V2 --discovery $TARGET --key-file $DIR/key"
	r := newLUKSRig(t)
	r.expect("volume move $V1 --to $V1 --discovery $TARGET", 1, "already")
	r.expect(move+" --rate 1", 0, "move to $V2, running")
	r.expect("volume attach $V2 -d pf0vf1 --discovery $TARGET", 1, "is the destination of volume")
	r.must(r.daemon.Close())
	r.config.Volumes.Hold = true
	r.start()
	r.config.Volumes.Hold = false
	r.expect("volume release $V1", 0)
	r.expect("volume show $V1", 0, "move to $V2, paused")
	r.expect("volume cancel-move $V1", 0, "stays on namespace $V1")
	r.await(move+" --rate 1", 0) // It is refused until the header has been read.
	r.expect("volume detach $V1", 0)
	r.expect(attachLUKS+"one", 0)
	r.expect(move+" --wait", 0, "has ended: online, 18 MiB, AES-128-XTS")
	r.must(r.daemon.Close())
	r.start()
	r.await("volume show $V1", 0, "Remote id: $V2", "online")
	r.expect("volume attach $V2 -d pf0vf1 --discovery $TARGET", 1, "another id of volume $V1")
	r.expect("volume move $V1 --to $V1 --discovery $TARGET", 1, "has room for")
}

func TestPassphraseFromAKeyService(t *testing.T) {
	vault := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"data":{"key":"the first secret"}}`) }))
	t.Cleanup(vault.Close)
	r := newLUKSRig(t, func(r *rig) {
		r.config.Keys.Services = []keyservice.Service{{Name: "v", Type: "vault", Address: vault.URL, TokenFile: r.write("token", "t"), Allow: []string{"kv"}}}
	})
	r.expect("volume detach $V1", 0)
	r.expect("volume attach $V1 -d pf0vf1 --discovery $TARGET --luks2 --key-ref v:kv/a", 0)
	r.expect("volume remove-passphrase $V1 --passphrase-file $DIR/one", 1, "v:kv/a")
	r.expect("volume rekey $V1 --rate 1", 0)
	r.must(r.daemon.Close())
	r.start()
	r.await("volume show $V1", 0, "online")
	r.expect("volume resume $V1 --rate none --wait", 0, "has ended")
}
