package main

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// runTargetBriefly starts npid target with an ended context, so that it stops once it is up.
func runTargetBriefly(arguments ...string) (string, error) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	var out strings.Builder
	root := newRootCommand()
	root.SetOut(&out)
	root.SetArgs(append([]string{"target", "--listen", "127.0.0.1:0"}, arguments...))
	err := root.ExecuteContext(ctx)
	return out.String(), err
}

func TestTargetPrintsWhatToAttach(t *testing.T) {
	const id = "0f8fad5b-d9cb-469f-a165-70867728950e"
	path := filepath.Join(t.TempDir(), "disk")
	out, err := runTargetBriefly("--namespace", "size=1M,block-size=512,read-only,uuid="+id, "--namespace", "file="+path+",size=2MiB")
	if err != nil {
		t.Fatal(err)
	}
	kept, err := os.ReadFile(path + ".uuid")
	if err != nil {
		t.Fatal(err)
	}
	words := strings.Join(strings.Fields(out), " ")
	for _, want := range []string{
		"1 " + id + " 1048576 512 memory (read-only)",
		"2 " + strings.TrimSpace(string(kept)) + " 2097152 4096 " + path,
		"nvme connect -t tcp -a 127.0.0.1",
	} {
		if !strings.Contains(words, want) {
			t.Errorf("the output lacks %q:\n%s", want, out)
		}
	}
}

func TestTargetNamesWhatIsWrong(t *testing.T) {
	for argument, want := range map[string]string{
		"--namespace=size=lots":               `"size=lots": want a size`,
		"--namespace=size=1M,colour=red":      `"colour=red": want size=`,
		"--namespace=size=1M,uuid=7":          `"uuid=7"`,
		"--namespace=block-size=512":          "needs a size",
		"--namespace=size=1000":               "not a whole number of 4096-byte blocks",
		"--namespace=size=1M,block-size=1024": "not 512 or 4096",
		"--nqn=disk":                          `does not start with "nqn."`,
		"--allow-host=me":                     "host: NQN",
		"--pollers=0":                         "--pollers",
		"--listen=127.0.0.1":                  "missing port",

		"--namespace=file=" + filepath.Join(t.TempDir(), "absent"): "give a size to create it",
	} {
		if _, err := runTargetBriefly(argument); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s failed with %v, want %q", argument, err, want)
		}
	}
}
