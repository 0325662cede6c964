package acceltest

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"sync/atomic"
	"unsafe"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/xts"
)

// shape says which steps a sequence has, and which way it runs.
type shape struct {
	copies     bool
	compresses bool // or decompresses
	cipher     accel.Op
	digests    bool
	reversed   bool
}

func everyShape() (shapes []shape) {
	for _, cipher := range []accel.Op{0, accel.OpEncrypt, accel.OpDecrypt} {
		for i := range 8 {
			shapes = append(shapes, shape{copies: i&1 != 0, cipher: cipher, digests: i&2 != 0, reversed: i&4 != 0})
		}
	}
	for _, s := range shapes {
		if s.compresses = s.cipher != 0; s.compresses {
			shapes = append(shapes, s)
		}
	}
	return shapes
}

// host is an address space that, like a real one, is contiguous only within each mapping.
type host struct {
	memory             []byte
	readable, writable bool
	faults             atomic.Int32
}

const mappingBytes = 20 << 10

func (h *host) Resolve(address uint64, length int, write bool) []byte {
	if address >= uint64(len(h.memory)) || write && !h.writable || !write && !h.readable {
		return nil
	}
	rest := h.memory[address:]
	return rest[:min(len(rest), length, mappingBytes-int(address%mappingBytes))]
}

func (h *host) Fault(pointer uintptr) bool {
	h.faults.Add(1)
	return pointer-uintptr(unsafe.Pointer(&h.memory[0])) < uintptr(len(h.memory))
}

// job is one sequence, its memory, and what that must hold afterwards.
type job struct {
	shape
	parameters accel.Cipher
	checks     bool
	host       host
	region     accel.Region
	scattered  accel.Region // region, unless that is plain bytes
	input      []byte
	buffer     []byte

	wantHost   []byte
	wantBuffer []byte
	wantCRC    uint32

	sequence accel.Sequence
	done     func(error)
	then     func()
	complete bool
	err      error
}

func (j *job) String() string {
	return fmt.Sprintf("%+v of %d bytes (blocks %d, units %d, %d extents)",
		j.shape, len(j.buffer), j.parameters.BlockBytes, j.parameters.UnitBytes, len(j.region.Extents))
}

func (r *rig) randomSize(s shape) int {
	if s.cipher == 0 {
		return r.random.IntN(40 << 10)
	}
	if s.compresses {
		return r.random.IntN(7) * accel.CompressedBlockBytes
	}
	return r.random.IntN(11) * (512 << r.random.IntN(4))
}

func (r *rig) newJobs(count, size int) []*job {
	shapes, jobs := everyShape(), make([]*job, count)
	for i := range jobs {
		s := shapes[r.random.IntN(len(shapes))]
		s.compresses = s.compresses && size%accel.CompressedBlockBytes == 0
		jobs[i] = r.newJob(s, size)
	}
	return jobs
}

func (r *rig) newJob(s shape, size int) *job {
	j := &job{shape: s, checks: s.digests && r.random.IntN(2) == 0, input: r.randomBytes(size)}
	output := j.input
	if s.compresses {
		output = r.chooseCompression(j)
	} else if s.cipher != 0 {
		output = r.chooseCipher(j)
	}
	r.scatter(j)
	j.host.readable, j.host.writable = !s.reversed, s.reversed
	j.buffer, j.wantBuffer, j.wantHost = bytes.Clone(j.input), output, bytes.Clone(j.host.memory)
	switch {
	case s.copies && s.reversed:
		j.wantBuffer = j.input
		j.store(j.wantHost, output)
	case s.copies:
		j.buffer = r.randomBytes(size)
		j.store(j.wantHost, j.input)
		j.store(j.host.memory, j.input)
	}
	digested := output
	if s.reversed {
		digested = j.input
	}
	j.wantCRC = crc32.Checksum(digested, crc32.MakeTable(crc32.Castagnoli))
	return j
}

// chooseCipher picks j's parameters, makes some blocks of its input zeroes, and returns the right output.
func (r *rig) chooseCipher(j *job) []byte {
	blockBytes := 512 << r.random.IntN(4)
	for len(j.input)%blockBytes != 0 {
		blockBytes /= 2
	}
	unitBytes := []int{512, blockBytes}[r.random.IntN(2)]
	key, sector := r.keys[r.random.IntN(len(r.keys))], r.random.Uint64()>>1
	j.parameters = accel.Cipher{Key: key.tested, BlockBytes: blockBytes, UnitBytes: unitBytes, First: xts.Tweak{Low: sector}, Step: xts.Tweak{Low: 1}}

	output := make([]byte, len(j.input))
	for start := 0; start < len(output); start += blockBytes {
		block := j.input[start:][:blockBytes]
		clear(block[:[]int{0, 0, 0, blockBytes - 1, blockBytes}[r.random.IntN(5)]])
		for at := start; at < start+blockBytes; at += unitBytes {
			if j.cipher == accel.OpEncrypt {
				key.reference.Encrypt(output[at:], j.input[at:at+unitBytes], sector+uint64(at/unitBytes))
			} else if !isZero(block) {
				key.reference.Decrypt(output[at:], j.input[at:at+unitBytes], sector+uint64(at/unitBytes))
			}
		}
	}
	return output
}

func isZero(b []byte) bool { return bytes.Count(b, []byte{0}) == len(b) }

// scatter gives j a region that is cut anywhere, out of order, and has noise between its extents.
func (r *rig) scatter(j *job) {
	longest := []int{40, 700, 5000, 1 << 20}[r.random.IntN(4)]
	var extents []accel.Extent
	for left := len(j.input); left > 0; {
		length := min(left, 1+r.random.IntN(longest))
		extents, left = append(extents, accel.Extent{Length: length}), left-length
	}
	end := r.random.IntN(16)
	for _, i := range r.random.Perm(len(extents)) {
		extents[i].Address = uint64(end)
		end += extents[i].Length + r.random.IntN(16)
	}
	j.host.memory = r.randomBytes(end + 16)
	j.scattered = accel.Region{Space: &j.host, Extents: extents}
	j.region = j.scattered
	if len(extents) == 1 && r.random.IntN(2) == 0 {
		j.region = accel.Region{Bytes: j.host.memory[extents[0].Address:][:extents[0].Length]}
	}
}

func (j *job) store(memory, data []byte) {
	for _, e := range j.scattered.Extents {
		data = data[copy(memory[e.Address:][:e.Length], data):]
	}
}

func (j *job) appendUpperSteps(s *accel.Sequence, channel *accel.Channel) {
	s.Begin(channel, len(j.buffer))
	if j.copies {
		s.AppendCopy(&j.region)
	}
	switch {
	case j.compresses && j.cipher == accel.OpEncrypt:
		s.AppendCompressAndEncrypt(&j.parameters)
	case j.compresses:
		s.AppendDecompressAndDecrypt(&j.parameters)
	case j.cipher == accel.OpEncrypt:
		s.AppendEncrypt(&j.parameters)
	case j.cipher == accel.OpDecrypt:
		s.AppendDecrypt(&j.parameters)
	}
}

func (j *job) memoryIsRight() bool {
	return bytes.Equal(j.buffer, j.wantBuffer) && bytes.Equal(j.host.memory, j.wantHost)
}
