package opi_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest"
	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (r rig) stateFile() string { return filepath.Join(r.Config.StateDir, store.FileName) }

// recorder copies the state file after each commit, which is when the daemon hands over its image.
type recorder struct {
	handover.Store
	file   string
	mu     sync.Mutex
	states [][]byte
}

func (r *recorder) Put(name string, fd int) error {
	if name == "daemon.state" {
		state, _ := os.ReadFile(r.file)
		r.mu.Lock()
		r.states = append(r.states, state)
		r.mu.Unlock()
	}
	return r.Store.Put(name, fd)
}

func TestCrashAfterEachCommit(t *testing.T) {
	r, memory := newRig(t), handover.NewMemory()
	recorded := &recorder{Store: memory, file: r.stateFile()}
	r.Options.Store = recorded
	r.Start()
	drive := r.drive()
	r.do(drive...)
	r.do(callf("UpdateQosVolume", `{"qos_volume": {"name": "qosVolumes/q", "limits": {"max": {"rw_iops_kiops": 5}}}}`), teardown[5], controller(""))
	r.do(teardown...)
	r.Stop()
	memory.Close()
	if len(recorded.states) < 2*len(drive) {
		t.Fatalf("only %d commits were seen", len(recorded.states))
	}

	r.Options.Store = nil
	for i, state := range recorded.states {
		must(t, os.WriteFile(r.stateFile(), state, 0o600))
		r.Start()
		daemontest.Eventually(t, fmt.Sprint("objects and model agree after commit ", i), r.agrees)
		r.Stop()
	}
}

// agrees reports whether the model holds exactly what the objects of drive call for.
func (r rig) agrees() bool {
	shown, noController := r.try(named("GetNvmeController", controllerName))
	_, noNamespace := r.try(named("GetNvmeNamespace", namespaceName))
	limits, _ := r.try(named("GetQosVolume", "qosVolumes/q"))
	devices, volumes := r.devices(), r.volumes()
	switch {
	case noController != nil:
		return len(devices) == 0
	case len(devices) != 1 || !strings.Contains(shown, `"active":true`):
		return false
	case noNamespace != nil:
		return len(volumes) == 0
	}
	return len(volumes) == 1 && volumes[0].KeyBits == 256 && volumes[0].State != npidv1.VolumeState_VOLUME_STATE_DETACHING &&
		strings.Contains(limits, fmt.Sprintf(`"rwIopsKiops":"%d"`, volumes[0].Limits.GetTotalIops()/1000))
}

func TestSecretsAreSealedAndFollowTheMasterKey(t *testing.T) {
	r, log := newRig(t), new(zaptest.Buffer)
	r.Options.Log = zap.New(zapcore.NewCore(zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig()), zapcore.Lock(log), zap.DebugLevel))
	r.Start()
	secure := remote("secure", `, "tcp": {"psk": "`+psk+`"}`)
	r.do(r.drive()[:6]...)
	r.do(secure, call{"ListEncryptedVolumes", "{}"}, call{"ListNvmeRemoteControllers", "{}"})
	r.refused(codes.Unimplemented, subsystem(`, "psk": "`+psk+`"`))
	r.Stop()
	if !strings.Contains(log.String(), "AES_XTS_256") {
		t.Error("the audit log lacks the call")
	}
	r.hasNoSecret("the log", log.Bytes())
	state, err := os.ReadFile(r.stateFile())
	must(t, err)
	r.hasNoSecret("the state file", state)

	r.Config.Keys.MasterKeyFile = filepath.Join(t.TempDir(), "key")
	must(t, os.WriteFile(r.Config.Keys.MasterKeyFile, []byte(strings.Repeat("ab", 32)), 0o600))
	r.Restart()
	must(t, os.Remove(filepath.Join(r.Config.StateDir, store.MasterKeyName)))
	r.Restart()
	r.do(namespace("rn1", ""), secure)
	r.hasDrive()
}

func TestKeyThatIsNotStored(t *testing.T) {
	r := newRig(t)
	r.Config.Keys.Storage = config.StorageNone
	r.Start()
	r.do(r.drive()...)
	r.Restart()
	r.says(named("GetNvmeNamespace", namespaceName), "OPER_STATE_OFFLINE")
	r.refused(codes.FailedPrecondition, namespace("rn1", ""))
	r.refused(codes.AlreadyExists, encrypted("rn1", otherKey))
	r.do(encrypted("rn1", key))
	r.hasDrive()
	r.Stop()
	state, err := store.Inspect(r.Config.StateDir)
	must(t, err)
	for _, o := range state.Objects {
		if o.Sealed != nil {
			t.Errorf("%s has a stored secret", o.Name)
		}
	}
}

func TestObjectsOutliveTheStateFile(t *testing.T) {
	r := newRig(t)
	r.Options.Store = handover.NewMemory()
	r.Start()
	r.do(r.drive()...)
	r.Host(r.devices()[0])
	r.Stop()
	must(t, os.WriteFile(r.stateFile(), []byte("damaged"), 0o600))
	r.Restart()
	r.says(named("GetEncryptedVolume", "encryptedVolumes/e"), "rn1")
	if _, err := r.try(teardown[0]); err == nil {
		t.Error("a change succeeded without a state file")
	}
	r.hasDrive()

	r.Stop()
	must(t, os.Remove(r.stateFile()))
	r.Restart()
	r.do(teardown[0], namespace("rn1", ""))
	r.hasDrive()
}
