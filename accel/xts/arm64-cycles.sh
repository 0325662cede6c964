#!/bin/sh
# Prints llvm-mca's estimate of each arm64 kernel's AES-256 loop, and of the CRC that checks a read, in cycles
# per 16-byte block.
# Usage: arm64-cycles.sh [CPU]. The default, neoverse-n1, needs an LLVM with a model of that core.
#
# Neoverse cores fuse AESE with the AESMC after it, and llvm-mca does not. The
# "fused" column leaves out the second of each adjacent pair.
set -eu
cpu=${1:-neoverse-n1}
binary=$(mktemp)
trap 'rm -f "$binary"' EXIT
cd "$(dirname "$0")"
GOARCH=arm64 go test -c -o "$binary" ..

disassemble() {
	llvm-objdump --no-show-raw-insn --no-leading-addr --mattr=+aes,+crc --disassemble-symbols="$1.abi0" "$binary" |
		sed 's/0x[0-9a-f]* <.*/./'
}

# The loop runs from the count of bytes left to the backward branch. Within a unit it skips the next seed.
loop() {
	disassemble "github.com/npid-project/npid/accel/xts.${1}ARMv8" |
		awk '/subs.*#(128|0x80)/ { on = 1 }
			on && /b\.ne/ { getline; getline; print "b.ne ."; next }
			on { print }
			on && /b\.lo/ { exit }'
}

fuse() {
	awk '!($1 ~ /^aesi?mc$/ && last ~ /^aes[ed]$/ && $2 == register) { print } { last = $1; register = $2 }'
}

# The argument is how many blocks the loop takes at a time.
cycles() {
	llvm-mca -mtriple=aarch64 -mcpu="$cpu" -mattr=+aes,+crc -iterations=200 |
		awk -v blocks="$1" '/^Total Cycles/ { printf "%.1f", $3 / 200 / blocks }'
}

printf '%-14s %8s %8s\n' kernel unfused fused
for kernel in encrypt decrypt encryptDigest; do
	printf '%-14s %8s %8s\n' "$kernel" "$(loop "$kernel" | cycles 8)" "$(loop "$kernel" | fuse | cycles 8)"
done
printf '%-14s %8s\n' crc32c "$(disassemble github.com/npid-project/npid/internal/crc32c.fold | sed -n '/sub.*#0x200/,/b\.hs/p' | cycles 32)"
printf '%-14s %8s\n' hash/crc32 "$(disassemble hash/crc32.castagnoliUpdate | sed -n '/cmp.*#0x10$/,/[[:space:]]b[[:space:]]/p' | cycles 1)"
