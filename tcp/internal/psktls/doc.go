// Package psktls is a TLS 1.3 client (RFC 8446) that authenticates only with an
// external pre-shared key, which crypto/tls cannot do. All cryptography but the
// finite-field groups comes from the standard library.
//
// It offers one key, the one cipher suite that belongs to the key's hash
// (TLS_AES_128_GCM_SHA256 or TLS_AES_256_GCM_SHA384) and psk_dhe_ke, so sessions
// have forward secrecy. There are no certificates, older versions, resumption or
// early data: a server that declines the key is refused.
//
// To audit it, read in this order:
//
//	schedule.go   the key schedule (section 7)
//	record.go     protecting one record (5.2, 5.3)
//	stream.go     the record layer, alerts, tickets and key updates (5.1, 6, 4.6)
//	hello.go      the hello messages (4.1, 4.2)
//	groups.go     key exchange (4.2.8)
//	handshake.go  the order of the handshake (2.2, 4.4)
//	conn.go       the net.Conn
//
// Client gives a blocking Conn. Detach turns that into a Stream, which has one
// owner, never blocks by itself and allocates only when keys change.
package psktls
