// Package yamlhint names common causes of an error in a YAML file, which the parser's own words do not.
package yamlhint

import (
	"bytes"
	"regexp"
)

var slips = []struct {
	form  *regexp.Regexp
	cause string
}{
	{regexp.MustCompile(`(?m)^ *\t[ \t]*[^\s#]`), "YAML is indented with spaces, and this line has a tab"},
	{regexp.MustCompile(`(?m)^[^#\n]*\x{a0}`), "this line has a no-break space, as if pasted from a web page; use a plain one"},
	{regexp.MustCompile("(?m)^```"), "this line is a Markdown fence; remove it"},
}

// Find looks for the likely cause in a text that has failed to parse. Valid YAML can have these forms too.
func Find(text []byte) (line int, cause string, found bool) {
	for _, slip := range slips {
		if at := slip.form.FindIndex(text); at != nil {
			return 1 + bytes.Count(text[:at[0]], []byte("\n")), slip.cause, true
		}
	}
	return 0, "", false
}
