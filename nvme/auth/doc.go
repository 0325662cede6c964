// Package auth authenticates a host to an NVMe over Fabrics target, and the target to the host.
//
// There are two methods, which can be used together. [CHAP] sets up in-band authentication with DH-HMAC-CHAP
// (NVMe 2.1, 8.3.4.5), from a [Secret] (DHHC-1). [TLS] derives the pre-shared key for a TLS handshake
// (NVMe/TCP 1.0, 3.6.1.3), from a [TLSKey] (NVMeTLSkey-1). Secrets and keys are read from the text that nvme-cli
// writes. They are immutable and safe for concurrent use. They print as "[redacted]", and no error from parsing
// one quotes any part of it.
//
// [Authenticate] runs DH-HMAC-CHAP. It knows nothing of the transport: its caller carries these messages in
// Authentication Send and Receive commands.
//
//	host                    controller
//	Negotiate        ──►
//	                 ◄──    Challenge
//	Reply            ──►
//	                 ◄──    Success1 or Failure1
//	Success2         ──►    (two-way only)
//
// It blocks and computes for some milliseconds, so keep it off pollers.
package auth
