package daemon

import (
	"context"
	"fmt"
	"time"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
)

// servicePatience is how long waiting hosts are kept for a new master key.
const servicePatience = 2 * time.Second

// masterKeyRefs is empty unless the master key is at a key service. While it stays the same, a restart needs no service.
func masterKeyRefs(c *config.Config) string {
	if c.Keys.MasterKeyRef == "" {
		return ""
	}
	return c.Keys.MasterKeyRef + " " + c.Keys.PreviousMasterKeyRef
}

// keysOf says where the master keys are, and fetches those that are at a key service.
func keysOf(ctx context.Context, c *config.Config) (keys store.Keys, err error) {
	keys = store.Keys{File: c.Keys.MasterKeyFile, PreviousFile: c.Keys.PreviousMasterKeyFile, AllowUnreadable: c.Keys.LockUnreadable}
	fetch := func(setting, ref string) (store.Fetched, error) {
		if ref == "" {
			return store.Fetched{}, nil
		}
		content, err := c.Keys.Client().FetchOwn(ctx, ref)
		return store.Fetched{Ref: ref, Content: content}, c.Fault(setting, err)
	}
	if keys.Fetched, err = fetch("keys.master_key_ref", c.Keys.MasterKeyRef); err == nil {
		keys.PreviousFetched, err = fetch("keys.previous_master_key_ref", c.Keys.PreviousMasterKeyRef)
	}
	return keys, err
}

// resumeOn opens the state for a new configuration, while hosts wait.
func (l *lastGood) resumeOn(c *config.Config) (openState, error) {
	if refs := masterKeyRefs(c); refs != "" && refs == masterKeyRefs(l.config) {
		return l.resume(c.StateDir, store.Keys{Held: l.image.MasterKey, AllowUnreadable: c.Keys.LockUnreadable})
	}
	ctx, cancel := context.WithTimeout(context.Background(), servicePatience)
	defer cancel()
	keys, err := keysOf(ctx, c)
	if err != nil {
		return openState{}, err
	}
	return l.resume(c.StateDir, keys)
}

// checkMasterKey only warns if the successor will inherit the key, so that a key service in trouble blocks no upgrade.
func (p *preflight) checkMasterKey(state *store.State) (warning, err error) {
	c, setting := p.config, "keys.master_key_file"
	if c.Keys.MasterKeyRef != "" {
		setting = "keys.master_key_ref"
	}
	keys, err := keysOf(context.Background(), c)
	if err == nil {
		err = c.Fault(setting, keys.Check(c.StateDir, state))
	}
	inherits := p.hasDevices && p.running.KeepsLastGood && masterKeyRefs(c) != "" && masterKeyRefs(c) == p.running.MasterKeyRefs
	if err != nil && inherits {
		return fmt.Errorf("a restart will use the master key in memory, but a start after a stop or a reboot would fail: %w", err), nil
	}
	return nil, err
}
