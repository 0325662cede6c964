//go:build system

package daemon_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestContentCheckKnowsWhatRealToolsWrite(t *testing.T) {
	const (
		leastForXFS = 300 << 20
		luksFormat  = "cryptsetup luksFormat --batch-mode --key-file - --pbkdf-force-iterations 1000 --disable-locks "
	)
	r := daemontest.New(t, 1).Start()
	for _, c := range []struct{ command, input, want string }{
		{"mkfs.ext4 -q -b 4096", "", "ext4"},
		{"mkfs.ext4 -q -b 1024", "", "ext4"},
		{"mkfs.xfs -q", "", "XFS"},
		{"sfdisk -q --no-tell-kernel", "label: gpt\n,\n", "GPT"},
		{"sfdisk -q --no-tell-kernel", "label: dos\n,\n", "MBR"},
		{luksFormat + "--type luks1", "word", "LUKS header"},
		{luksFormat + "--type luks2 --pbkdf pbkdf2", "word", "LUKS header"},
	} {
		image, err := os.Create(filepath.Join(t.TempDir(), "image"))
		must(t, err)
		must(t, image.Truncate(leastForXFS))
		words := strings.Fields(c.command)
		runTool(t, c.input, words[0], append(words[1:], image.Name())...)
		start := make([]byte, 256<<10)
		_, err = io.ReadFull(image, start)
		must(t, err)
		must(t, image.Close())

		inSPDKLayout := withLayout(r.Volume(0), npidv1.TweakLayout_TWEAK_LAYOUT_SPDK_SOFTWARE)
		expect := func(how string, volume *npidv1.VolumeSpec, want string) {
			if got := warningsOf(t, r, volume); !strings.Contains(got, want) || want == "" && got != "" {
				t.Errorf("%s, %s: got %q, want %q", c.command, how, got, want)
			}
		}
		fill(t, r, withoutKey(r.Volume(0)), start)
		expect("plaintext under a key", r.Volume(0), c.want)
		expect("plaintext without a key", withoutKey(r.Volume(0)), "")
		fill(t, r, inSPDKLayout, start)
		if !strings.Contains(c.command, "luks1") { // All that follows its first block is noise in any layout.
			expect("the wrong layout", r.Volume(0), "make sense in spdk-software")
		}
		expect("the right layout", inSPDKLayout, "")
	}
}
