package model

import (
	"cmp"

	"github.com/npid-project/npid/internal/control/store"
)

// Readdress gives a stored volume other addresses, with no daemon to try them. The next one still checks that
// they lead to the same namespace.
func Readdress(record *store.Volume, paths, discovery []string) error {
	if err := cmp.Or(completeAddresses("path", paths, ioPort), completeAddresses("discovery", discovery, DiscoveryPort)); err != nil {
		return err
	}
	if len(paths)+len(discovery) == 0 || max(len(paths), len(discovery)) > maxAddresses {
		return Errorf(Invalid, "give 1 to %d paths or discovery endpoints", maxAddresses)
	}
	c := record.Spec.Connection
	if c.Paths, c.Discovery = paths, discovery; len(paths) > 0 {
		c.Subnqn = cmp.Or(c.Subnqn, record.Remote.SubNQN)
	}
	record.Disabled, record.Remote.Discovered = nil, nil
	return nil
}
