package daemon_test

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/keyservice"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/daemon"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host/workload"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	vaultToken = "token-of-the-mock-vault"
	// In place of a key, these make the mock fail.
	sealed, silent = "sealed", "silent"
)

// mockVault gives the rig a service named vault. Storing in the map sets the key of a name below vault:kv/.
func mockVault(t *testing.T, r *daemontest.Rig) *sync.Map {
	keys := new(sync.Map)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		switch key, ok := keys.Load(strings.TrimPrefix(request.URL.Path, "/v1/kv/")); {
		case !ok:
			w.WriteHeader(http.StatusNotFound)
		case key == sealed:
			w.WriteHeader(http.StatusServiceUnavailable)
		case key == silent:
			<-request.Context().Done()
		default:
			fmt.Fprintf(w, `{"data":{"key":%q}}`, key)
		}
	}))
	t.Cleanup(func() { r.Stop(); server.Close() })
	r.Config.Keys.Services = []keyservice.Service{{
		Name: "vault", Type: "vault", Address: server.URL, TokenFile: keyFile(t, vaultToken), Allow: []string{"kv"}, Timeout: 10 * daemontest.Patience,
	}}
	return keys
}

func withRef(volume *npidv1.VolumeSpec, ref string) *npidv1.VolumeSpec {
	volume.Encryption = &npidv1.Encryption{KeyRef: ref}
	return volume
}

func volumeOf(t *testing.T, r *daemontest.Rig, index int) *npidv1.Volume {
	t.Helper()
	reply, err := r.Control.GetVolume(t.Context(), &npidv1.GetVolumeRequest{VolumeId: r.IDs[index].String()})
	must(t, err)
	return reply.Volume
}

func awaitOnline(t *testing.T, r *daemontest.Rig, index int) {
	t.Helper()
	daemontest.Eventually(t, "the volume is online", func() bool { return volumeOf(t, r, index).State == npidv1.VolumeState_VOLUME_STATE_ONLINE })
}

func awaitProblem(t *testing.T, r *daemontest.Rig, words string) {
	t.Helper()
	daemontest.Eventually(t, "the status says: "+words, func() bool { return strings.Contains(problemsOf(t, r), words) })
}

func wantRefusal(t *testing.T, err error, code codes.Code, words string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want %v with %q", err, code, words)
	}
}

func TestVolumeWaitsForTheRightKeyFromItsService(t *testing.T) {
	r := daemontest.New(t, 2)
	keys, log := mockVault(t, r), captureLog(r)
	keys.Store("a", daemontest.Key+daemontest.Key2)
	keys.Store("b", daemontest.Key+daemontest.Key2)
	device := r.Start().Create(daemontest.Function(0), withRef(r.Volume(0), "vault:kv/a"))
	r.Create(daemontest.Function(1), withRef(r.Volume(1), "vault:kv/b"))
	verifier := workload.NewVerifier(workload.VerifyOptions{Seed: 1, Commands: 20, Range: workload.Range{Length: 1 << 20}})
	must(t, verifier.Run(t.Context(), r.Host(device)))

	keys.Store("a", sealed)
	keys.Store("b", silent)
	r.Restart()
	awaitProblem(t, r, "is locked: key vault:kv/a: the key service is unavailable: it is sealed")
	keys.Store("a", daemontest.Key2+daemontest.Key)
	awaitProblem(t, r, "is locked: key vault:kv/a has changed at its service")
	keys.Store("a", daemontest.Key+daemontest.Key2)
	awaitOnline(t, r, 0)
	must(t, verifier.Check(t.Context(), r.Host(device)))
	detach(t, r, r.Volume(1))

	shown := []byte(log.String() + volumeOf(t, r, 0).String())
	r.Stop()
	must(t, filepath.WalkDir(filepath.Dir(r.Config.StateDir), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(path)
			shown = append(shown, content...)
		}
		return err
	}))
	raw, _ := hex.DecodeString(daemontest.Key)
	for _, secret := range []string{daemontest.Key, string(raw), vaultToken, `"sealed":`} {
		if bytes.Contains(shown, []byte(secret)) {
			t.Errorf("the log, a reply or a file has %q", secret)
		}
	}
}

func TestRestartNeedsNoKeyServiceAndWarnsOfAChangedKey(t *testing.T) {
	r := daemontest.New(t, 1)
	keys := mockVault(t, r)
	r.Options.Store = handover.NewMemory()
	keys.Store("a", daemontest.Key+daemontest.Key2)
	r.Start().Create(daemontest.Function(0), withRef(r.Volume(0), "vault:kv/a"))
	keys.Store("a", silent)
	r.Restart()
	awaitOnline(t, r, 0)
	r.Create(daemontest.Function(0), withRef(r.Volume(0), "vault:kv/a"))

	keys.Store("a", daemontest.Key2+daemontest.Key)
	r.Restart()
	awaitProblem(t, r, "it would stay locked after a reboot: key vault:kv/a has changed")
	keys.Store("a", daemontest.Key+daemontest.Key2)
	daemontest.Eventually(t, "the warning is gone", func() bool { return problemsOf(t, r) == "" })
}

func TestBadKeyReferencesAreRefused(t *testing.T) {
	r := daemontest.New(t, 1)
	keys := mockVault(t, r)
	keys.Store("a", daemontest.Key+daemontest.Key2)
	keys.Store("word", "a passphrase")
	r.Start()
	for _, c := range []struct {
		encryption *npidv1.Encryption
		code       codes.Code
		words      string
	}{
		{&npidv1.Encryption{KeyRef: "vault:kv/../a"}, codes.InvalidArgument, "key_ref"},
		{&npidv1.Encryption{KeyRef: "vault:sys/a"}, codes.PermissionDenied, "allow list"},
		{&npidv1.Encryption{KeyRef: "vault:kv/none"}, codes.NotFound, "no such key"},
		{&npidv1.Encryption{KeyRef: "vault:kv/word"}, codes.FailedPrecondition, "does not hold an AES-XTS key"},
		{&npidv1.Encryption{KeyRef: "vault:kv/a", KeyCheck: "00000000"}, codes.InvalidArgument, "does not match"},
		{&npidv1.Encryption{KeyRef: "vault:kv/a", Key: r.Volume(0).Encryption.Key}, codes.InvalidArgument, "only one"},
		{&npidv1.Encryption{KeyRef: "vault:kv/a", KeyStorage: npidv1.KeyStorage_KEY_STORAGE_WRAPPED}, codes.InvalidArgument, "never stored"},
	} {
		volume := r.Volume(0)
		volume.Encryption = c.encryption
		wantRefusal(t, attach(t, r, volume), c.code, c.words)
	}
}

func TestMasterKeyFromAKeyService(t *testing.T) {
	r := daemontest.New(t, 2)
	keys := mockVault(t, r)
	r.Options.Store = handover.NewMemory()
	r.Start().Create(daemontest.Function(0), r.Volume(0))
	restartWith := func(ref, previous string) {
		t.Helper()
		// The last good configuration is kept as text, so these settings must come from a file.
		was, service := r.Config, r.Config.Keys.Services[0]
		next, err := config.Load(keyFile(t, fmt.Sprintf(
			"keys: {master_key_ref: %q, previous_master_key_ref: %q, services: [{name: vault, type: vault, address: %q, token_file: %q, allow: kv}]}",
			ref, previous, service.Address, service.TokenFile)))
		must(t, err)
		next.StateDir, next.RunDir, next.Metrics, next.Fabric, r.Config = was.StateDir, was.RunDir, was.Metrics, was.Fabric, next
		r.Restart()
		awaitOnline(t, r, 0)
	}

	keys.Store("master", sealed)
	restartWith("vault:kv/master", "")
	awaitProblem(t, r, "last good configuration")
	if _, err := daemon.Preflight(r.Config); err == nil {
		t.Error("the preflight passed a new master key that cannot be fetched")
	}
	keys.Store("master", strings.Repeat("ab", 32))
	restartWith("vault:kv/master", "")
	must(t, os.Remove(filepath.Join(r.Config.StateDir, store.MasterKeyName)))
	wantRefusal(t, attach(t, r, withRef(r.Volume(1), "vault:kv/master")), codes.PermissionDenied, "master key")

	keys.Store("master", sealed)
	if warning, err := daemon.Preflight(r.Config); warning == nil || err != nil {
		t.Errorf("without the service, the preflight gave the warning %v and the error %v", warning, err)
	}
	restartWith("vault:kv/master", "")
	if problems := problemsOf(t, r); problems != "" {
		t.Errorf("a restart without the service has problems: %s", problems)
	}

	keys.Store("master", strings.Repeat("ab", 32))
	keys.Store("next", strings.Repeat("cd", 32))
	restartWith("vault:kv/next", "vault:kv/master")
	keys.Delete("master")
	r.Stop()
	r.Options.Store = handover.None
	restartWith("vault:kv/next", "")
	r.Stop()
	keys.Store("next", sealed)
	if _, err := daemon.Start(r.Config, r.Options); err == nil || !strings.Contains(err.Error(), "keys.master_key_ref") {
		t.Errorf("a first start without the master key gave %v", err)
	}
}
