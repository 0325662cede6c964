package keyservice

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const maxRefBytes = 512

var (
	nameForm = regexp.MustCompile(`^[A-Za-z][\w-]{0,31}$`)
	// A segment has no character that a URL, a proxy or a server could read as anything but itself.
	segmentForm = regexp.MustCompile(`^[\w.@=+-]*[\w@=+-]$`)
)

// ref is "SERVICE:PATH" or "SERVICE:PATH#FIELD".
type ref struct{ service, path, field string }

// parseRef's error does not quote the text, which may be a key given by mistake.
func parseRef(text string) (r ref, err error) {
	var hasField bool
	r.service, r.path, _ = strings.Cut(text, ":")
	r.path, r.field, hasField = strings.Cut(r.path, "#")
	if len(text) > maxRefBytes || !nameForm.MatchString(r.service) || !isPath(r.path) || hasField && !segmentForm.MatchString(r.field) {
		return ref{}, fmt.Errorf("%w: want SERVICE:PATH or SERVICE:PATH#FIELD, in at most %d bytes; %s", ErrInvalid, maxRefBytes, pathRule)
	}
	return r, nil
}

const pathRule = "each part of a path has letters, digits and any of _.@=+- and does not end in a dot"

func isPath(path string) bool {
	return !slices.ContainsFunc(strings.Split(path, "/"), func(segment string) bool { return !segmentForm.MatchString(segment) })
}

// isWithin compares whole segments, so "keys/a" does not allow "keys/ab".
func (r ref) isWithin(allowed string) bool { return strings.HasPrefix(r.path+"/", allowed+"/") }
