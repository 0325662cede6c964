// Package version names the build.
package version

import "runtime/debug"

// release is set by the linker in packaged builds.
var release string

// String returns the release, or failing that what the Go tool recorded.
func String() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
