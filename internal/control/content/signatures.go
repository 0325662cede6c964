package content

import "bytes"

var signatures = []struct {
	name   string
	offset int
	magic  string
}{
	{"an XFS file system", 0, "XFSB"},
	{"an NTFS file system", 3, "NTFS    "},
	{"a GPT partition table", 512, "EFI PART"},
	{"an LVM physical volume", 512, "LABELONE"},
	{"an ext2, ext3 or ext4 file system", 1080, "\x53\xef"},
	{"a GPT partition table", 4096, "EFI PART"},
	{"a Btrfs file system", 65600, "_BHRfS_M"},
	{"an MBR partition table or a boot sector", 510, "\x55\xaa"}, // last, since GPT and NTFS have it too
}

func isLUKS(stored []byte) bool { return bytes.HasPrefix(stored, []byte("LUKS\xba\xbe")) }

// plaintextFormat names what stored holds. Ciphertext has any two bytes by chance in one volume of 65,536, so the
// sector around a signature must not be noise.
func plaintextFormat(stored []byte) string {
	for _, s := range signatures {
		if s.offset >= len(stored) || !bytes.HasPrefix(stored[s.offset:], []byte(s.magic)) {
			continue
		}
		if sensibleSectors(stored[s.offset&^(sectorBytes-1):][:sectorBytes]) > 0 {
			return s.name
		}
	}
	return ""
}
