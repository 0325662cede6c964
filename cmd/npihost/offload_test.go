package main

import (
	"crypto/sha256"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/nvme"
)

func TestCommandsThatRunOnTheCard(t *testing.T) {
	drive := hosttest.Start(t, hosttest.Config{BlockBytes: 4096, Bytes: 10 << 20})
	drive.Attach(2)
	run := func(input, line string) (string, error) {
		drive.AwaitVacancy()
		return npihost(t.Context(), drive, input, line)
	}
	image := make([]byte, 9<<20+123) // It takes three commands.
	_, _ = rand.NewChaCha8([32]byte{}).Read(image)
	clear(image[8192:12288])
	_, err := run(string(image), "write")
	hosttest.Must(t, err)
	for _, step := range [][2]string{
		{fmt.Sprint("sha256 --length ", len(image)), fmt.Sprintf("%x\n", sha256.Sum256(image))},
		{"sha256 --offset 7 --length 5", fmt.Sprintf("%x\n", sha256.Sum256(image[7:12]))},
		{"sha256 --offset 10M", fmt.Sprintf("%x\n", sha256.Sum256(nil))},
		{"crc32c --offset 1 --length 9M", fmt.Sprintf("%08x\n", crc32.Checksum(image[1:][:9<<20], crc32.MakeTable(crc32.Castagnoli)))},
		{"map", fmt.Sprintf("0 8192\n12288 %d\n", 9<<20-8192)},
		{"map -n 2", ""},
		{"scrub", ""},
		{"copy --from-nsid 1 -n 2 --length 9M --to 4k", ""},
		{"sha256 -n 2 --offset 4k --length 9M", fmt.Sprintf("%x\n", sha256.Sum256(image[:9<<20]))},
		{"copy --offset 4k --length 12k --to 1M", ""},
		{"read --offset 1M --length 12k", string(image[4096:16384])},
	} {
		if got, err := run("", step[0]); err != nil || got != step[1] {
			t.Errorf("%s: got %.80q (%v), want %.80q", step[0], got, err, step[1])
		}
	}

	drive.Gate.Fail(nvme.UnrecoveredReadError)
	for line, want := range map[string]string{
		"copy":                                      `"to"`,
		"copy --length 5M --to 4M":                  "overlap",
		"copy --length 4k --to 4097":                "multiples of 4096",
		"copy --length 2M --to 9M":                  "within the namespace",
		"copy --from-nsid 3 --to 0":                 "not active",
		"copy --from-nsid 1 -n 2 --length 0 --to 0": "leave it out",
		"sha256 --length 0":                         "leave it out",
		"map --offset 1":                            "multiples of 4096",
		"sha256 --offset 11M":                       "within the namespace",
		"scrub --offset 8M":                         "at 8388608: unrecovered read error",
	} {
		if _, err := run("", line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
}
