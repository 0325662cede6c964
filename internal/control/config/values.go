package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Size is a number of bytes. In text it may have a unit, which is always a power of 1024.
type Size int

var sizeForm = regexp.MustCompile(`^(?i)(\d+(?:\.\d+)?) ?(?:([kmg])i?)?b?$`)

// UnmarshalText reads 65536, 64K, 64KB or 64KiB, and the same with M and G.
func (s *Size) UnmarshalText(text []byte) error {
	parts := sizeForm.FindStringSubmatch(string(text))
	if parts == nil {
		return errors.New("want a size such as 4096, 128K or 64MiB")
	}
	bytes, _ := strconv.ParseFloat(parts[1], 64)
	if unit := strings.ToLower(parts[2]); unit != "" {
		bytes = math.Ldexp(bytes, 10*(1+strings.Index("kmg", unit)))
	}
	if bytes != math.Trunc(bytes) || bytes > 1<<40 {
		return errors.New("want a whole number of bytes, up to 1024G")
	}
	*s = Size(bytes)
	return nil
}

// CPUList is a set of CPUs, in the order given.
type CPUList []int

const maxCPU = 1023

// UnmarshalText adds CPUs in the kernel's notation, such as "2-5,8".
func (l *CPUList) UnmarshalText(text []byte) error {
	for part := range strings.SplitSeq(string(text), ",") {
		firstText, lastText, isRange := strings.Cut(part, "-")
		if !isRange {
			lastText = firstText
		}
		first, firstErr := strconv.Atoi(strings.TrimSpace(firstText))
		last, lastErr := strconv.Atoi(strings.TrimSpace(lastText))
		if firstErr != nil || lastErr != nil || first > last || last > maxCPU {
			return fmt.Errorf("want CPU numbers up to %d, such as 2-5,8", maxCPU)
		}
		for cpu := first; cpu <= last; cpu++ {
			if slices.Contains(*l, cpu) {
				return fmt.Errorf("CPU %d is named twice", cpu)
			}
			*l = append(*l, cpu)
		}
	}
	return nil
}

const (
	unixPrefix = "unix:"
	// MaxSocketPathBytes is the kernel's limit on a Unix socket's path.
	MaxSocketPathBytes = 107
)

// SplitAddress turns "unix:PATH" or "host:port" into the arguments of net.Listen and net.Dial.
func SplitAddress(text string) (network, address string, err error) {
	if path, ok := strings.CutPrefix(text, unixPrefix); ok {
		path = strings.TrimPrefix(path, "//")
		if path == "" || len(path) > MaxSocketPathBytes {
			return "", "", fmt.Errorf("a socket's path must have 1 to %d bytes", MaxSocketPathBytes)
		}
		if path[0] == '@' {
			return "", "", errors.New("an abstract socket has no permissions, so any user could connect; give a path")
		}
		return "unix", path, nil
	}
	_, port, err := net.SplitHostPort(text)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return "", "", fmt.Errorf("%q is neither host:port nor unix:PATH", text)
	}
	return "tcp", text, nil
}

// IsLoopback reports whether only this machine can reach host:port.
func IsLoopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	ip, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && ip.IsLoopback()
}
