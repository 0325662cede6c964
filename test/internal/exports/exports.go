// Package exports loads what the module shows to other modules, as the compiler sees it.
package exports

import (
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"iter"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// Module is the module's path, with the slash that comes before a package's folder.
const Module = "github.com/npid-project/npid/"

// Internal reports whether other modules are barred from importing a package.
func Internal(path string) bool { return slices.Contains(strings.Split(path, "/"), "internal") }

// Load returns, by path, the packages in a source tree that other modules can import.
func Load(t testing.TB, tree string) map[string]*types.Package {
	t.Helper()
	list := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Name}} {{.Export}}", "./...")
	list.Dir = tree
	files := map[string]string{}
	var public []string
	for line := range strings.SplitSeq(rig.Output(t, list), "\n") {
		fields := strings.SplitN(line, " ", 3)
		path, name := fields[0], fields[1]
		files[path] = fields[2]
		if strings.HasPrefix(path, Module) && name != "main" && !Internal(path) {
			public = append(public, path)
		}
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(files[path]) })
	packages := map[string]*types.Package{}
	for _, path := range public {
		p, err := compiled.Import(path)
		if err != nil {
			t.Fatal(err)
		}
		packages[path] = p
	}
	return packages
}

// Objects yields the exported constants, variables, functions and types of packages.
func Objects(packages map[string]*types.Package) iter.Seq[types.Object] {
	return func(yield func(types.Object) bool) {
		for _, p := range packages {
			for _, name := range p.Scope().Names() {
				if token.IsExported(name) && !yield(p.Scope().Lookup(name)) {
					return
				}
			}
		}
	}
}

// Name is an object's package path and name.
func Name(object types.Object) string { return object.Pkg().Path() + "." + object.Name() }
