package stack

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

func TestAnotherModuleServesItsOwnDevice(t *testing.T) {
	if testing.Short() {
		t.Skip("builds and runs a program")
	}
	tree, folder := rig.Release("").Source(t), t.TempDir()
	must(t, os.CopyFS(folder, os.DirFS("testdata/outside")))
	// With this module's requirements and sums it needs no download.
	for _, name := range []string{"go.mod", "go.sum"} {
		text, err := os.ReadFile(filepath.Join(tree, name))
		must(t, err)
		must(t, os.WriteFile(filepath.Join(folder, name), text, 0o600))
	}
	goTool := func(input string, args ...string) string {
		command := exec.Command("go", args...)
		command.Dir, command.Stdin = folder, strings.NewReader(input)
		command.Env = append(command.Environ(), "GOPROXY=off", "GOWORK=off")
		return rig.Output(t, command)
	}
	const npid = "github.com/npid-project/npid"
	goTool("", "mod", "edit", "-module=example.com/outside", "-require="+npid+"@v0.0.0", "-replace="+npid+"="+tree)

	var data strings.Builder
	for i := range 8192 {
		fmt.Fprintf(&data, "%07d,", i)
	}
	if got := goTool(data.String(), "run", "."); got != "stored "+data.String()+"\nread "+data.String() {
		t.Errorf("the program printed %d bytes, which begin %.100q", len(got), got)
	}
}
