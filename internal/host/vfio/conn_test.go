package vfio

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// dialScripted connects to a server that sends script after the first request, and hangs up.
func dialScripted(t *testing.T, script []byte) *Conn {
	dir, err := os.MkdirTemp("", "vfio")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	listener, err := net.Listen("unix", filepath.Join(dir, "cntrl"))
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		defer listener.Close()
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.ReadFull(conn, make([]byte, headerBytes+accessBytes))
			_, _ = conn.Write(script)
			_ = conn.Close()
		}
	}()
	c, err := Dial(t.Context(), listener.Addr().String(), time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

var goodReply = AppendMessage(nil, 1, CmdRegionRead, FlagReply, append(make([]byte, accessBytes), 7, 0, 0, 0))

func TestASecondReplyEndsTheConnection(t *testing.T) {
	c := dialScripted(t, append(goodReply, goodReply...))
	if value, err := c.Read(t.Context(), RegionBAR0, 0, 4); value != 7 || err != nil {
		t.Errorf("got %d, %v", value, err)
	}
	<-c.failed
	if !strings.Contains(c.Err().Error(), "matches no request") {
		t.Error(c.Err())
	}
}

func TestFailuresOfACall(t *testing.T) {
	refusal := AppendMessage(nil, 1, CmdRegionRead, FlagReply|FlagError, nil)
	le.PutUint32(refusal[12:], uint32(unix.ENOSPC))
	for want, script := range map[error][]byte{unix.ENOSPC: refusal, ErrDisconnected: goodReply[:20]} {
		if _, err := dialScripted(t, script).Read(t.Context(), RegionBAR0, 0, 4); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func FuzzReplies(f *testing.F) {
	f.Add(goodReply)
	f.Add(AppendMessage(nil, 1, CmdRegionRead, FlagReply, nil))
	f.Fuzz(func(t *testing.T, script []byte) {
		if _, err := dialScripted(t, script).Read(t.Context(), RegionBAR0, 0, 4); err == nil && len(script) < len(goodReply) {
			t.Error("accepted a reply that is too short")
		}
	})
}
