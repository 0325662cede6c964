//go:build compat

package compat

import (
	"cmp"
	"go/types"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/exports"
	"github.com/npid-project/npid/test/internal/rig"
)

// internalMoves says where a release's internal packages and types have gone. No program could name those.
var internalMoves = map[string]string{
	"internal/config":        "internal/control/config",
	"internal/datapath":      "internal/control/datapath",
	"internal/dhchap":        "nvme/auth",
	"internal/dhchap.Config": "nvme/auth.CHAP",
	"internal/fdstore":       "handover",
	"internal/linkwatch":     "bdev/remote/linkwatch",
	"internal/metrics":       "internal/control/metrics",
	"internal/nvmekey":       "nvme/auth",
	"internal/poller":        "poller",
	"internal/store":         "internal/control/store",
}

// newCall matches a call that a gRPC service has gained. That adds a method to its generated client
// interface, which gRPC counts as no break: a mock must embed the interface, as a server must.
var newCall = regexp.MustCompile(`^- \./proto/[\w/]+\.\w+Client\.\w+: added$`)

// apidiff takes every type that has changed its package for a new one. So a
// complaint is dropped if only a moved type's name differs, and what apidiff
// then leaves out, the members and constants of such types, is compared here.
func TestExportedGoNames(t *testing.T) {
	tree := rig.Release("").Source(t)
	present := api(exports.Load(t, tree))
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		for line := range strings.Lines(apidiff(t, release.Source(t), tree)) {
			if line = strings.TrimSpace(line); !present.onlyMoved(line) && !newCall.MatchString(line) {
				t.Error(line)
			}
		}
		for old := range exports.Objects(exports.Load(t, release.Source(t))) {
			switch old := old.(type) {
			case *types.Const:
				if now, ok := present.lookUp(old.Pkg().Path(), old.Name()).(*types.Const); ok && now.Val().ExactString() != old.Val().ExactString() {
					t.Errorf("%s was %v and is %v", exports.Name(old), old.Val(), now.Val())
				}
			case *types.TypeName:
				if now, ok := present.lookUp(old.Pkg().Path(), old.Name()).(*types.TypeName); ok && now.IsAlias() {
					present.compareMembers(t, old, now.Type())
				}
			}
		}
	})
}

// apidiff returns the incompatible changes between two source trees.
func apidiff(t *testing.T, oldTree, newTree string) string {
	t.Helper()
	module, saved := strings.TrimSuffix(exports.Module, "/"), filepath.Join(t.TempDir(), "api")
	save, compare := exec.Command("apidiff", "-m", "-w", saved, module), exec.Command("apidiff", "-m", "-incompatible", saved, module)
	save.Dir, compare.Dir = oldTree, newTree
	rig.Output(t, save)
	return rig.Output(t, compare)
}

// api is this tree's public packages, by path.
type api map[string]*types.Package

func (a api) lookUp(path, name string) types.Object {
	if a[path] == nil {
		return nil
	}
	return a[path].Scope().Lookup(name)
}

var (
	typeChange = regexp.MustCompile(`^- \./([\w/]+)\.\S+: changed from (.+) to (.+)$`)
	typeName   = regexp.MustCompile(`(?:(\w[\w./-]*)\.)?(\w+)`)
)

func (a api) onlyMoved(complaint string) bool {
	parts := typeChange.FindStringSubmatch(complaint)
	if parts == nil {
		return false
	}
	home, was, is := exports.Module+parts[1], parts[2], parts[3]
	// Equal words mean a cause other than a move, unless an alias hides one.
	return a.resolve(home, was) == a.resolve(home, is) && (was != is || a.resolve(home, was) != a.qualify(home, was))
}

// qualify gives its package to each name in a type's text that the package home declares.
func (a api) qualify(home, text string) string {
	return typeName.ReplaceAllStringFunc(text, func(word string) string {
		if _, declared := a.lookUp(home, word).(*types.TypeName); declared {
			return home + "." + word
		}
		return word
	})
}

// resolve rewrites a type's text with the name under which each part is declared now.
func (a api) resolve(home, text string) string {
	return typeName.ReplaceAllStringFunc(a.qualify(home, text), func(word string) string {
		parts := typeName.FindStringSubmatch(word)
		folder, ours := strings.CutPrefix(parts[1], exports.Module)
		if !ours {
			return word
		}
		moved := cmp.Or(internalMoves[folder+"."+parts[2]], cmp.Or(internalMoves[folder], folder)+"."+parts[2])
		folder, name, _ := strings.Cut(moved, ".")
		if alias, ok := a.lookUp(exports.Module+folder, name).(*types.TypeName); ok && alias.IsAlias() {
			return types.TypeString(types.Unalias(alias.Type()), nil)
		}
		return exports.Module + moved
	})
}

// compareMembers checks that a type's alias offers all that the type did.
func (a api) compareMembers(t *testing.T, old *types.TypeName, now types.Type) {
	t.Helper()
	was, is := a.members(old.Type()), a.members(now)
	for name, kind := range was {
		if is[name] != kind {
			t.Errorf("%s: %s was %q and is %q", exports.Name(old), name, kind, is[name])
		}
	}
	if types.IsInterface(now) && len(is) > len(was) {
		t.Errorf("%s has gained a method", exports.Name(old))
	}
}

// members describes what a program can rely on in a type.
func (a api) members(t types.Type) map[string]string {
	members := map[string]string{}
	if types.Comparable(t) {
		members["=="] = "allowed"
	}
	switch underlying := t.Underlying().(type) {
	case *types.Struct:
		for field := range underlying.Fields() {
			if field.Exported() {
				members["field "+field.Name()] = a.describe(field.Type())
			}
		}
	case *types.Interface:
	default:
		members["the underlying type"] = a.describe(underlying)
	}
	for kind, receiver := range map[string]types.Type{"method ": t, "pointer method ": types.NewPointer(t)} {
		for method := range types.NewMethodSet(receiver).Methods() {
			if method.Obj().Exported() {
				members[kind+method.Obj().Name()] = a.describe(method.Type())
			}
		}
	}
	return members
}

// describe is a type's resolved text, without the names of its parameters.
func (a api) describe(t types.Type) string {
	if f, ok := t.(*types.Signature); ok {
		t = types.NewSignatureType(nil, nil, nil, unnamed(f.Params()), unnamed(f.Results()), f.Variadic())
	}
	return a.resolve("", types.TypeString(t, nil))
}

func unnamed(list *types.Tuple) *types.Tuple {
	var bare []*types.Var
	for v := range list.Variables() {
		bare = append(bare, types.NewParam(v.Pos(), nil, "", v.Type()))
	}
	return types.NewTuple(bare...)
}
