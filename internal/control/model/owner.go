package model

import (
	"cmp"
	"math"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/npid-project/npid/internal/acl"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil && id != math.MaxUint32
}

// resolveOwner turns names into numbers, so that a restart does not depend on the user database.
func resolveOwner(field string, pcie *npidv1.PcieSpec) (err error) {
	pcie.Owner, err = resolveID(field+".owner", pcie.Owner, func(name string) (string, error) {
		found, err := user.Lookup(name)
		return cmp.Or(found, &user.User{}).Uid, err
	})
	if err != nil {
		return err
	}
	pcie.Group, err = resolveID(field+".group", pcie.Group, func(name string) (string, error) {
		found, err := user.LookupGroup(name)
		return cmp.Or(found, &user.Group{}).Gid, err
	})
	return err
}

func resolveID(field, text string, lookUp func(name string) (string, error)) (string, error) {
	if text = strings.TrimSpace(text); text == "" {
		return "", nil
	}
	if id, ok := parseID(text); ok {
		return strconv.FormatUint(uint64(id), 10), nil
	}
	id, err := lookUp(text)
	if err != nil {
		return "", Invalidf(field, "%q is neither a numeric id nor a name that the daemon knows", text)
	}
	return id, nil
}

// makeFolder makes a device's folder, for its owner and group if it has either, and otherwise for the daemon's group.
func (m *Model) makeFolder(name, owner, group string) error {
	var grantees []acl.Grantee
	if id, ok := parseID(owner); ok {
		grantees = append(grantees, acl.Grantee{ID: id})
	}
	if id, ok := parseID(group); ok {
		grantees = append(grantees, acl.Grantee{ID: id, IsGroup: true})
	}
	folder := filepath.Join(m.config.RunDir, name)
	if err := os.MkdirAll(folder, 0o750); err != nil || len(grantees) == 0 {
		return err
	}
	if err := acl.Reserve(folder, grantees); err != nil {
		return err
	}
	type runDir struct{}
	unlock, err := m.lock(m.ctx, runDir{})
	if err != nil {
		return err
	}
	defer unlock()
	return acl.LetThrough(m.config.RunDir, grantees)
}
