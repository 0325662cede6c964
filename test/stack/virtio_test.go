package stack

import "slices"

func init() {
	ranks = slices.Insert(ranks, slices.Index(ranks, "internal/host"), "internal/host/virtio")
	strangers["internal/host"] = append(strangers["internal/host"], "vhost")
}
