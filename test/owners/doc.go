// Package owners tests, with real user ids, who can reach a device. It needs root.
package owners
