//go:build purego || !(amd64 || arm64)

package xts

func assemblyImplementations() []implementation { return nil }
