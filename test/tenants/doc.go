// Package tenants tests the real daemon beside tenants whose targets are slow. Its tests need a build tag: "system"
// for the memory test, and "spdk" for those that run SPDK's target.
package tenants
