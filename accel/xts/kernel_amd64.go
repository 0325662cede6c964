//go:build !purego

package xts

import "golang.org/x/sys/cpu"

func assemblyImplementations() (list []implementation) {
	if !cpu.X86.HasAES || !cpu.X86.HasSSE42 {
		return nil
	}
	withRegisters := func(bits int) func(key, key2 []byte) kernel {
		return func(key, key2 []byte) kernel {
			a := newAssembly(key, key2)
			a.registerBits = bits
			return a
		}
	}
	// Package cpu reports these two only together with AVX-512.
	const vaes, vpclmulqdq = 1 << 9, 1 << 10
	if cpu.X86.HasAVX2 && cpu.X86.HasPCLMULQDQ && extendedFeatures()&(vaes|vpclmulqdq) == vaes|vpclmulqdq {
		if cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW {
			list = append(list, implementation{"vaes512", withRegisters(512)})
		}
		list = append(list, implementation{"vaes", withRegisters(256)})
	}
	return append(list, implementation{"aesni", withRegisters(128)})
}

// runBatch calls directly: through a table, b would escape to the heap.
func (a *assembly) runBatch(m mode, b *batch) {
	switch bits := a.registerBits; {
	case bits == 512 && m == encrypt:
		encryptVAES512(&a.forward, b)
	case bits == 512 && m == decrypt:
		decryptVAES512(&a.inverse, b)
	case bits == 512:
		encryptDigestVAES512(&a.forward, b)
	case bits == 256 && m == encrypt:
		encryptVAES(&a.forward, b)
	case bits == 256 && m == decrypt:
		decryptVAES(&a.inverse, b)
	case bits == 256:
		encryptDigestVAES(&a.forward, b)
	case m == encrypt:
		encryptAESNI(&a.forward, b)
	case m == decrypt:
		decryptAESNI(&a.inverse, b)
	default:
		encryptDigestAESNI(&a.forward, b)
	}
}

// extendedFeatures returns ECX of CPUID leaf 7.
func extendedFeatures() uint32

//go:noescape
func encryptAESNI(s *schedule, b *batch)

//go:noescape
func decryptAESNI(s *schedule, b *batch)

//go:noescape
func encryptDigestAESNI(s *schedule, b *batch)

//go:noescape
func encryptVAES(s *schedule, b *batch)

//go:noescape
func decryptVAES(s *schedule, b *batch)

//go:noescape
func encryptDigestVAES(s *schedule, b *batch)

//go:noescape
func encryptVAES512(s *schedule, b *batch)

//go:noescape
func decryptVAES512(s *schedule, b *batch)

//go:noescape
func encryptDigestVAES512(s *schedule, b *batch)
