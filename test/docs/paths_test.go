package docs

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

const (
	root            = "../.."
	installedManual = "/usr/share/doc/npid"
)

var pagePath = regexp.MustCompile(`\bdocs/[\w/-]+\.(?:md|svg)\b`)

// installed returns the files and folders that the packages put in the manual's folder, under their names in the source.
func installed(t *testing.T) (paths []string) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(root, "deploy/nfpm.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	var recipe struct{ Contents []struct{ Src, Dst string } }
	if err := yaml.Unmarshal(text, &recipe); err != nil {
		t.Fatal(err)
	}
	for _, entry := range recipe.Contents {
		sources, _ := fs.Glob(os.DirFS(root), entry.Src)
		for _, source := range sources {
			destination := entry.Dst
			if strings.HasSuffix(destination, "/") {
				destination += filepath.Base(source)
			}
			if destination == filepath.Join(installedManual, source) {
				paths = append(paths, filepath.Join(root, source))
			}
		}
	}
	return paths
}

func TestLinksWorkInTheInstalledManual(t *testing.T) {
	paths := installed(t)
	for _, page := range append(pages(t), readme) {
		for _, target := range find(t, link, page) {
			path, _, _ := strings.Cut(target, "#")
			file := filepath.Join(filepath.Dir(page), path)
			has := func(p string) bool { return file == p || strings.HasPrefix(file, p+"/") }
			if path != "" && !slices.ContainsFunc(paths, has) {
				t.Errorf("%s links to %s, which deploy/nfpm.yaml does not install beside it", page, path)
			}
		}
	}
}

func TestPagesThatTheSourceNamesExist(t *testing.T) {
	source := os.DirFS(root)
	err := fs.WalkDir(source, ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case slices.Contains([]string{".git", "bin", "dist"}, path) && entry.IsDir():
			return fs.SkipDir
		case !slices.Contains([]string{".go", ".proto", ".yaml", ".service"}, filepath.Ext(path)):
			return nil
		}
		text, err := fs.ReadFile(source, path)
		for _, page := range pagePath.FindAllString(string(text), -1) {
			if _, err := fs.Stat(source, page); err != nil {
				t.Errorf("%s: %v", path, err)
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestEveryPageIsInAPartOfTheManual(t *testing.T) {
	entries, err := os.ReadDir(filepath.Join(root, "docs"))
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		if !slices.Contains([]string{"guides", "reference", "internals"}, entry.Name()) {
			t.Errorf("move %s into guides, reference or internals, where its links are checked", entry.Name())
		}
	}
}
