package stack

import "slices"

func init() {
	ranks = slices.Insert(ranks, slices.Index(ranks, "cmd/npictl/internal/npictl"), "cmd/npictl/internal/fleet", "cmd/npictl/internal/importer")
}
