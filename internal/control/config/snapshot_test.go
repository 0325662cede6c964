package config

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"
)

func TestSnapshotOutlivesTheFiles(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"npid.yaml":  "keys: {master_key_file: master.key}\nfabric: {defaults: {data_digest: false, auth: {host_secret_file: secret}}}",
		"master.key": "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f",
		"secret":     "DHHC-1:00:aGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGicgrbe:",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	c, err := Load(filepath.Join(dir, "npid.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	c.RunDir, c.Pollers.Count = "/run/by-flag", 3
	if err := c.Check(); err != nil {
		t.Fatal(err)
	}
	text, err := c.Snapshot()
	if err != nil || os.RemoveAll(dir) != nil {
		t.Fatal(err)
	}
	restored, err := Restore(text)
	if c.Keys.MasterKeyFile = ""; err != nil || !reflect.DeepEqual(restored, c) {
		t.Errorf("got %+v and %v, want %+v", restored, err, c)
	}
}
