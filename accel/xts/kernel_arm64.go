//go:build !purego

package xts

import "golang.org/x/sys/cpu"

func assemblyImplementations() []implementation {
	if !cpu.ARM64.HasAES || !cpu.ARM64.HasCRC32 {
		return nil
	}
	return []implementation{{"armv8", func(key, key2 []byte) kernel { return newAssembly(key, key2) }}}
}

func (a *assembly) runBatch(m mode, b *batch) {
	switch m {
	case encrypt:
		encryptARMv8(&a.forward, b)
	case decrypt:
		decryptARMv8(&a.inverse, b)
	default:
		encryptDigestARMv8(&a.forward, b)
	}
}

//go:noescape
func encryptARMv8(s *schedule, b *batch)

//go:noescape
func decryptARMv8(s *schedule, b *batch)

//go:noescape
func encryptDigestARMv8(s *schedule, b *batch)
