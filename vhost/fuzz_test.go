package vhost

import (
	"context"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/virtio"
)

// FuzzMessages handles a stream of messages, each of which passes a memory file or an eventfd.
func FuzzMessages(f *testing.F) {
	var seed []byte
	for _, m := range []message{
		{request: setFeatures, payload: virtio.Pack(uint64(featureLogAll))},
		{request: addMemReg, payload: virtio.Pack(uint64(0), uint64(0), uint64(memoryBytes), uint64(0), uint64(0))},
		{request: setLogBase, payload: virtio.Pack(uint64(logBytes), uint64(0x8000))},
		{request: setInflightFD, payload: virtio.Pack(uint64(4096), uint64(0x9000), uint16(2), uint16(ringSize))},
		{request: setVringNum, payload: virtio.Pack(uint32(0), uint32(ringSize))},
		{request: setVringAddr, payload: virtio.Pack(uint32(0), uint32(1), uint64(0), uint64(0x2000), uint64(0x1000), uint64(0x2000))},
		{request: setVringKick, payload: virtio.Pack(uint64(0))},
		{request: getConfig, payload: virtio.Pack(uint32(60), uint32(8), uint32(0), uint64(0))},
		{request: getVringBase, payload: virtio.Pack(uint64(0))},
		{request: remMemReg, payload: virtio.Pack(uint64(0), uint64(0), uint64(memoryBytes), uint64(0), uint64(0))},
	} {
		seed = append(seed, encodeMessage(m.request, 0, m.payload)...)
		f.Add(seed)
	}
	served := newDevice(f, 512, Config{})
	f.Fuzz(func(t *testing.T, stream []byte) {
		file, memory, err := host.NewSharedMemory(memoryBytes)
		must(t, err)
		event, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		must(t, err)
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		must(t, err)
		socket := os.NewFile(uintptr(pair[0]), "socket")
		conn, err := net.FileConn(socket)
		must(t, err)
		defer func() { _, _, _ = file.Close(), socket.Close(), unix.Munmap(memory); closeAll(event, pair[1]) }()

		ctx, cancel := context.WithTimeout(t.Context(), time.Second) // A stop waits for requests whose memory has gone.
		defer cancel()
		s, err := served.device.newSession(ctx, conn.(*net.UnixConn)) //nolint:forcetypeassert // It is one.
		must(t, err)
		defer s.close()
		for len(stream) >= headerBytes {
			m, err := parseHeader(stream)
			if err != nil {
				return
			}
			stream = stream[headerBytes+copy(m.payload, stream[headerBytes:]):]
			passed := int(file.Fd())
			if m.request == setVringKick || m.request == setVringCall {
				passed = event
			}
			fd, err := unix.Dup(passed)
			must(t, err)
			m.fds = []int{fd}
			if answer, _ := s.handle(m); answer != nil {
				closeAll(answer.fds...)
			}
		}
	})
}

// FuzzRing serves a ring that is any bytes. Afterwards the device must stop, and have completed all that it took.
func FuzzRing(f *testing.F) {
	chain := virtio.Pack(
		virtio.Descriptor{Address: 48, Length: 16, Flags: virtio.FlagNext, Next: 1},
		virtio.Descriptor{Address: dataAt, Length: 512, Flags: virtio.FlagNext | virtio.FlagWrite, Next: 2},
		virtio.Descriptor{Address: statusesAt, Length: 1, Flags: virtio.FlagWrite},
		uint64(typeRead), uint64(1), virtio.Descriptor{Length: 48, Flags: virtio.FlagIndirect})
	f.Add(chain, virtio.Pack(uint16(0), uint16(2), uint16(0), uint16(4)))
	f.Add(chain, virtio.Pack(uint16(0), uint16(2), uint16(0), uint16(0)))
	f.Add(chain, virtio.Pack(uint16(0), uint16(999)))
	r := newDevice(f, 512, Config{}).attach(usualFeatures)
	f.Fuzz(func(t *testing.T, descriptors, available []byte) {
		clear(r.memory[:2*pageBytes])
		copy(r.memory[:16*ringSize], descriptors)
		copy(r.memory[16*ringSize:pageBytes], available)
		must(t, r.conn.Start(r.ring, 0))
		base, err := r.conn.Stop(r.ring)
		must(t, err)
		if used := le.Uint16(r.memory[virtio.UsedAt(ringSize)+2:]); used != base {
			t.Errorf("it took %d requests, and completed %d", base, used)
		}
	})
}
