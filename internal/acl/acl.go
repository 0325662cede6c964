// Package acl opens a folder to one user or group, with POSIX access control lists.
// A file's owner may set those, whereas giving the file away takes root.
package acl

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// The extended attributes that hold the lists, as in Linux's posix_acl_xattr.h.
const (
	accessAttribute  = "system.posix_acl_access"
	defaultAttribute = "system.posix_acl_default"
	version          = 2
	headerBytes      = 4
	entryBytes       = 8
	noID             = ^uint32(0)

	tagOwner      = 0x01
	tagUser       = 0x02
	tagOwnerGroup = 0x04
	tagGroup      = 0x08
	tagMask       = 0x10
	tagOther      = 0x20

	read, write, search = 4, 2, 1
)

type entry struct {
	Tag, Permissions uint16
	ID               uint32
}

// Grantee is a user or a group.
type Grantee struct {
	ID      uint32
	IsGroup bool
}

func (g Grantee) entry(permissions uint16) entry {
	if g.IsGroup {
		return entry{tagGroup, permissions, g.ID}
	}
	return entry{tagUser, permissions, g.ID}
}

func ofMode(mode uint16) []entry {
	group := mode >> 3 & 7
	return []entry{{tagOwner, mode >> 6 & 7, noID}, {tagOwnerGroup, group, noID}, {tagMask, group, noID}, {tagOther, mode & 7, noID}}
}

// Reserve closes a folder to all but its owner and the grantees. They can read and
// write the files that are made in it later, as far as a file's mode allows its group.
func Reserve(folder string, grantees []Grantee) error {
	return cmp.Or(
		set(folder, accessAttribute, grant(ofMode(0o700), grantees, read|search)),
		set(folder, defaultAttribute, grant(ofMode(0o700), grantees, read|write)),
	)
}

// LetThrough lets the grantees reach what is in a folder, but not list it. Calls for one folder must not overlap.
func LetThrough(folder string, grantees []Grantee) error {
	entries, err := get(folder)
	if err != nil {
		return err
	}
	return set(folder, accessAttribute, grant(entries, grantees, search))
}

func grant(entries []entry, grantees []Grantee, permissions uint16) []entry {
	add := func(e entry) {
		if i := slices.IndexFunc(entries, func(have entry) bool { return have.Tag == e.Tag && have.ID == e.ID }); i >= 0 {
			entries[i].Permissions |= e.Permissions
		} else {
			entries = append(entries, e)
		}
	}
	for _, g := range grantees {
		add(g.entry(permissions))
	}
	add(entry{tagMask, permissions, noID})
	return entries
}

func get(path string) ([]entry, error) {
	value := make([]byte, 64<<10) // the longest attribute
	n, err := unix.Getxattr(path, accessAttribute, value)
	if errors.Is(err, unix.ENODATA) {
		info, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		return ofMode(uint16(info.Mode().Perm())), nil
	} else if err != nil {
		return nil, fmt.Errorf("read the access control list of %s: %w", path, err)
	}
	entries := make([]entry, (n-headerBytes)/entryBytes)
	_, err = binary.Decode(value[headerBytes:n], binary.LittleEndian, entries)
	return entries, err
}

func set(path, attribute string, entries []entry) error {
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Or(cmp.Compare(a.Tag, b.Tag), cmp.Compare(a.ID, b.ID)) })
	value, _ := binary.Append(binary.LittleEndian.AppendUint32(nil, version), binary.LittleEndian, entries) // Entries have a fixed size.
	if err := unix.Setxattr(path, attribute, value, 0); err != nil {
		return fmt.Errorf("set the access control list of %s: %w", path, err)
	}
	return nil
}
