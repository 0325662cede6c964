// Package auth holds the keys of NVMe over Fabrics, and the host's side of DH-HMAC-CHAP.
//
// It reads DH-HMAC-CHAP secrets (DHHC-1) and TLS pre-shared keys (NVMeTLSkey-1)
// in their text forms, and derives from them what goes on the wire. Keys are
// immutable and safe for concurrent use. They print as "[redacted]", and no
// error from this package quotes any part of its input.
//
// [Authenticate] knows nothing of the transport: its caller carries these
// messages in Authentication Send and Receive commands.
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
