//go:build !purego

package xts

import "golang.org/x/sys/cpu"

func assemblyImplementations() (list []implementation) {
	if !cpu.X86.HasAES || !cpu.X86.HasSSE42 {
		return nil
	}
	// Package cpu reports these two only together with AVX-512.
	const vaes, vpclmulqdq = 1 << 9, 1 << 10
	if cpu.X86.HasAVX2 && cpu.X86.HasPCLMULQDQ && extendedFeatures()&(vaes|vpclmulqdq) == vaes|vpclmulqdq {
		list = append(list, implementation{"vaes", func(key, key2 []byte) kernel {
			a := newAssembly(key, key2)
			a.wide = true
			return a
		}})
	}
	return append(list, implementation{"aesni", func(key, key2 []byte) kernel { return newAssembly(key, key2) }})
}

func (a *assembly) runBatch(m mode, b *batch) {
	switch {
	case a.wide && m == encrypt:
		encryptVAES(&a.forward, b)
	case a.wide && m == decrypt:
		decryptVAES(&a.inverse, b)
	case a.wide:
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
