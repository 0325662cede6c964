//go:build !purego && (amd64 || arm64)

package prefetch

//go:noescape
func lines(start *byte, size int, write bool)
