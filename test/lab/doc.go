// Package lab tests npid between real Linux at both ends: the stock nvme
// driver as its host, and nvmet as its target, each in a QEMU guest.
//
// Its tests have the build tag "lab". Run them with "make test-lab".
package lab
