// Package fio holds job files for fio's NBD engine, to run against `npihost nbd`.
// Its test, under the build tag "system", runs them over both transports.
package fio
