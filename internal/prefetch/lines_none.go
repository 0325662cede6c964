//go:build purego || !(amd64 || arm64)

package prefetch

func lines(*byte, int, bool) {}
