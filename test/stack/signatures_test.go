package stack

import (
	"go/types"
	"slices"
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/exports"
)

// oldWrapper was released with internal types in it, and so must stay.
var oldWrapper = []string{"sma.Model", "sma.Open", "sma.Parts"}

// Another module cannot name an internal type, so it could neither implement nor call what has one.
func TestExportedNamesNeedNoInternalType(t *testing.T) {
	if testing.Short() {
		t.Skip("compiles the module")
	}
	importsByFolder(t) // Reading the source lets go test's cache see when it changes.
	wrapped := 0
	for object := range exports.Objects(exports.Load(t, "../..")) {
		name := strings.TrimPrefix(exports.Name(object), exports.Module)
		s := search{seen: map[types.Type]bool{}}
		s.visitObject(object)
		if slices.Contains(oldWrapper, name) {
			wrapped += len(s.found)
		} else if s.found != nil {
			t.Errorf("%s exposes %s", name, strings.Join(s.found, ", "))
		}
	}
	if wrapped == 0 {
		t.Error("the search missed the internal types in sma's wrapper")
	}
}

// search finds the internal types that a user of one exported name would meet.
type search struct {
	seen  map[types.Type]bool
	found []string
}

func (s *search) visitObject(object types.Object) {
	switch t := object.Type().(type) {
	case *types.Named:
		if t.Obj() == object {
			s.visitMembers(t)
			return
		}
	case *types.Alias:
		if t.Obj() == object {
			s.visit(t.Rhs())
			return
		}
	}
	s.visit(object.Type())
}

func (s *search) visitMembers(t *types.Named) {
	s.visit(t.Underlying())
	for method := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		if method.Obj().Exported() {
			s.visit(method.Type())
		}
	}
}

func (s *search) visit(t types.Type) {
	if s.seen[t] {
		return
	}
	s.seen[t] = true
	switch t := t.(type) {
	case *types.Alias:
		if !t.Obj().Exported() || exports.Internal(t.Obj().Pkg().Path()) {
			s.visit(t.Rhs())
		}
	case *types.Named:
		s.visitNamed(t)
	case *types.Map:
		s.visit(t.Key())
		s.visit(t.Elem())
	case interface{ Elem() types.Type }:
		s.visit(t.Elem())
	case *types.Signature:
		for _, v := range slices.Concat(slices.Collect(t.Params().Variables()), slices.Collect(t.Results().Variables())) {
			s.visit(v.Type())
		}
	case *types.Struct:
		for field := range t.Fields() {
			if field.Exported() || field.Embedded() {
				s.visit(field.Type())
			}
		}
	case *types.Interface:
		for method := range t.Methods() {
			if method.Exported() {
				s.visit(method.Type())
			}
		}
	}
}

func (s *search) visitNamed(t *types.Named) {
	for argument := range t.TypeArgs().Types() {
		s.visit(argument)
	}
	switch p := t.Obj().Pkg(); {
	case p == nil || !strings.HasPrefix(p.Path(), exports.Module):
	case exports.Internal(p.Path()):
		s.found = append(s.found, strings.TrimPrefix(exports.Name(t.Obj()), exports.Module))
	case !t.Obj().Exported(): // An exported type has a search of its own.
		s.visitMembers(t)
	}
}
