package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const readme = "../../README.md"

var (
	codeBlock   = regexp.MustCompile("(?ms)^```.*?^```")
	link        = regexp.MustCompile(`\]\(([^):\s]+)\)`) // not to a URL
	heading     = regexp.MustCompile(`(?m)^#+ (.+)`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

func find(t *testing.T, form *regexp.Regexp, page string) (all []string) {
	t.Helper()
	text, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	for _, match := range form.FindAllSubmatch(codeBlock.ReplaceAll(text, nil), -1) {
		all = append(all, string(match[1]))
	}
	return all
}

func anchorOf(heading string) string {
	return strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
}

func pages(t *testing.T) []string {
	pages, _ := filepath.Glob("../../docs/*/*.md")
	if len(pages) == 0 {
		t.Fatal("there are no pages")
	}
	return pages
}

func TestLinksLeadSomewhere(t *testing.T) {
	for _, page := range append(pages(t), readme) {
		for _, target := range find(t, link, page) {
			path, anchor, _ := strings.Cut(target, "#")
			file := page
			if path != "" {
				file = filepath.Join(filepath.Dir(page), path)
			}
			if _, err := os.Stat(file); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if anchor != "" && !slices.ContainsFunc(find(t, heading, file), func(h string) bool { return anchorOf(h) == anchor }) {
				t.Errorf("%s: %s names no heading", page, target)
			}
		}
	}
}

func TestReadmeListsEveryPage(t *testing.T) {
	listed := find(t, link, readme)
	for _, page := range pages(t) {
		if !slices.Contains(listed, strings.TrimPrefix(page, "../../")) {
			t.Errorf("it lacks %s", page)
		}
	}
}
