package stack

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"
)

// layers lists the top folders from the lowest up.
var layers = []string{"nvme", "accel", "tcp", "bdev", "crypto", "nvmf", "npi", "sma"}

// strangers are lower layers of which a layer must still know nothing.
var strangers = map[string][]string{
	"accel":  {"nvme"},
	"crypto": {"tcp"},
	"npi":    {"tcp", "bdev", "crypto"},
}

func TestImportsRunOneWay(t *testing.T) {
	tree, checked := os.DirFS("../.."), 0
	for rank, layer := range layers {
		must(t, fs.WalkDir(tree, layer, func(path string, _ fs.DirEntry, err error) error {
			forTests := strings.HasSuffix(path, "_test.go") || strings.Contains(path, "test/")
			if err != nil || forTests || !strings.HasSuffix(path, ".go") {
				return err
			}
			for _, other := range foldersImportedBy(t, "../../"+path) {
				checked++
				if slices.Index(layers, other) > rank || slices.Contains(strangers[layer], other) {
					t.Errorf("%s imports %s", path, other)
				}
			}
			return nil
		}))
	}
	if checked == 0 {
		t.Error("found no imports")
	}
}

func foldersImportedBy(t *testing.T, path string) (folders []string) {
	t.Helper()
	file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)
	must(t, err)
	for _, spec := range file.Imports {
		if rest, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), "github.com/npid-project/npid/"); ours {
			folder, _, _ := strings.Cut(rest, "/")
			folders = append(folders, folder)
		}
	}
	return folders
}
