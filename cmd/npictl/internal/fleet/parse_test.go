package fleet

import (
	"encoding/binary"
	"strings"
	"testing"
	"unicode/utf16"
)

const clean = `devices:
  - pcie:
      virtual_id: 1
    serial: "007"
    labels:
      on: "true"
    volumes:
      - id: 6f1c0a52-3b7e-4d19-9a44-0c5e8d2b7f31
        connection:
          discovery:
            - 192.0.2.10:8009
          multipath: round-robin
        encryption:
          key_file: disk.key
        read_only: true
        nsid: 10
`

func rewritten(text string) (string, error) {
	file, err := Parse([]byte(text))
	if err != nil {
		return "", err
	}
	again, err := Marshal(file)
	return string(again), err
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	wide, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+clean)))
	want, err := rewritten(clean)
	if err != nil || !strings.Contains(want, `serial: "007"`) {
		t.Fatal(want, err)
	}
	for name, text := range map[string]string{
		"CRLF":           strings.ReplaceAll(clean, "\n", "\r\n"),
		"BOM":            "\ufeff" + clean,
		"UTF-16":         string(wide),
		"no last break":  strings.TrimSpace(clean),
		"markers":        "---\n# a card\n" + clean + "---\n",
		"unquoted":       strings.ReplaceAll(clean, `"`, ""),
		"trailing space": strings.ReplaceAll(clean, "\n", "  \n"),
		"other words":    strings.NewReplacer("round-robin", "ROUND_ROBIN", "read_only: true", "read_only: yes", "nsid: 10", "nsid: 010").Replace(clean),
		"merge":          strings.Replace(clean, "multipath: round-robin", "<<: &usual {multipath: round-robin}", 1),
	} {
		if got, err := rewritten(text); got != want {
			t.Errorf("%s: %v\n%s", name, err, got)
		}
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	for _, c := range [][3]string{
		{"virtual_id: 1", "virtual-id: 1", `line 3: "virtual-id" is not a key here; these are: physical_id, virtual_id`},
		{"virtual_id: 1", "virtual_id: -1", "line 3: pcie.virtual_id: want a whole number"},
		{"round-robin", "random", "line 12: connection.multipath: want one of failover"},
		{"key_file: disk.key", "key: 00ff", "line 14: encryption.key: this file holds no secrets"},
		{"key_file: disk.key", "luks2: {format: true}", "line 14: encryption.luks2.format: this is done once"},
		{"key_file: disk.key", "key_file:", "line 14: encryption.key_file: want one value"},
		{"read_only: true", "read_only: maybe", "line 15: read_only: want true or false"},
		{"nsid: 10", "read_only: false", `line 16: mapping key "read_only" already defined`},
		{"- 192", "192", "line 11: connection.discovery: want a list"},
		{`serial: "007"`, "tcp: {}", "line 4: tcp cannot go with pcie"},
		{"    serial", "\tserial", "line 4: YAML is indented with spaces"},
		{"nsid: 10\n", "nsid: 10\n---\ndevices: []\n", "line 17: a second YAML document"},
		{"devices:", "```yaml\ndevices:", "line 1: this line is a Markdown fence"},
		{"nsid: 10", "nsid:\u00a010", "line 16: this line has a no-break space"},
		{clean, "devices:\n", "line 1: there are no devices"},
		{clean, "# nothing\n", "the file is empty"},
	} {
		if _, err := Parse([]byte(strings.Replace(clean, c[0], c[1], 1))); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%q gave %v, not %q", c[1], err, c[2])
		}
	}
}

func TestAliasesCannotMultiplyWithoutBound(t *testing.T) {
	many := func(item string) string { return strings.Repeat(", "+item, 200) + "]" }
	text := "devices: [&d {volumes: [&v {connection: {paths: [a" + many("a") + "}}" + many("*v") + "}" + many("*d")
	if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), "more than") {
		t.Error(err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(clean)
	f.Fuzz(func(t *testing.T, text string) {
		if once, err := rewritten(text); err == nil {
			if twice, err := rewritten(once); twice != once {
				t.Errorf("%q became %q (%v)", once, twice, err)
			}
		}
	})
}
