package main

import (
	"errors"
	"math"
	"strconv"
	"strings"

	"github.com/npid-project/npid/cmd/npihost/internal/report"
	"github.com/npid-project/npid/internal/host"
)

// size is a flag in bytes, such as 512, 4k or 16MiB. Units are powers of 1024.
type size int64

func (s *size) Type() string { return "size" }

func (s *size) String() string {
	if *s == 0 {
		return "0"
	}
	return strings.ReplaceAll(report.Bytes(float64(*s)), " ", "")
}

func (s *size) Set(text string) error {
	digits := strings.TrimRight(strings.ToLower(text), "kmgtib")
	shift, known := map[string]int{
		"": 0, "b": 0, "k": 10, "kib": 10, "m": 20, "mib": 20, "g": 30, "gib": 30, "t": 40, "tib": 40,
	}[strings.ToLower(text)[len(digits):]]
	n, err := strconv.ParseInt(digits, 10, 64)
	if err != nil || !known || n < 0 || n > math.MaxInt64>>shift {
		return errors.New("want a size such as 512, 4k or 16MiB")
	}
	*s = size(n << shift)
	return nil
}

type doorbells struct{ *host.Doorbells }

func (d doorbells) Type() string          { return "mode" }
func (d doorbells) Set(text string) error { return d.UnmarshalText([]byte(text)) }
