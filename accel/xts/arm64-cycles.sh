#!/bin/sh
# Prints llvm-mca's estimate of each arm64 kernel's AES-256 loop, in cycles per 16-byte block.
# Usage: arm64-cycles.sh [CPU]. The default, neoverse-n1, needs an LLVM with a model of that core.
#
# Neoverse cores fuse AESE with the AESMC after it, and llvm-mca does not. The
# "fused" column leaves out the second of each adjacent pair.
set -eu
cpu=${1:-neoverse-n1}
binary=$(mktemp)
trap 'rm -f "$binary"' EXIT
cd "$(dirname "$0")"
GOARCH=arm64 go test -c -o "$binary" .

# The loop runs from the count of bytes left to the backward branch. Within a unit it skips the next seed.
loop() {
	llvm-objdump --no-show-raw-insn --no-leading-addr --mattr=+aes,+crc \
		--disassemble-symbols="github.com/npid-project/npid/accel/xts.${1}ARMv8.abi0" "$binary" |
		awk '/subs.*#(128|0x80)/ { on = 1 }
			on && /b\.ne/ { getline; getline; print "b.ne ."; next }
			on { sub(/0x[0-9a-f]+ <.*/, "."); print }
			on && /b\.lo/ { exit }'
}

fuse() {
	awk '!($1 ~ /^aesi?mc$/ && last ~ /^aes[ed]$/ && $2 == register) { print } { last = $1; register = $2 }'
}

cycles() {
	llvm-mca -mtriple=aarch64 -mcpu="$cpu" -mattr=+aes,+crc -iterations=200 |
		awk '/^Total Cycles/ { printf "%.1f", $3 / 200 / 8 }'
}

printf '%-14s %8s %8s\n' kernel unfused fused
for kernel in encrypt decrypt encryptDigest; do
	printf '%-14s %8s %8s\n' "$kernel" "$(loop "$kernel" | cycles)" "$(loop "$kernel" | fuse | cycles)"
done
