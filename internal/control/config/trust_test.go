package config

import (
	"testing"

	"github.com/npid-project/npid/bdev/remote"
)

func TestPathsAreTrustedOnlyWhereTheOperatorSaysSo(t *testing.T) {
	fabric := mustLoad(t, "fabric: {targets: [{subnqn: nqn.heads, trust_paths: yes}]}").Fabric
	for subNQN, want := range map[string]bool{"nqn.heads": true, "nqn.other": false} {
		if got := fabric.Settings(remote.Target{SubNQN: subNQN}, Connection{}).TrustPaths; got != want {
			t.Errorf("%s has TrustPaths %v", subNQN, got)
		}
	}
}
