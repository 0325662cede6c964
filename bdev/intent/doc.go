// Package intent keeps write intents: what the next process must know of a
// volume's writes if this one dies. A write that was sent and never answered
// may still land on the target, over newer data, until its fence time is over.
//
// Each volume has a [Record], a small file in the run folder that is mapped
// into memory. A poller only stores to that memory: it never opens a file or
// logs. Each store is of one word, and their order is such that a crash at any
// instant leaves a record that covers at least what it covered before.
//
// A record holds block ranges with deadlines, so a restart neither renews nor
// widens them. Deadlines are on CLOCK_BOOTTIME, and count only in the boot and
// the time namespace that made them.
//
// The run folder may be lost or replaced. It and the state folder therefore
// carry the same generation, a random token, for as long as no process has used
// one without the other. If they differ, any block may be in doubt.
//
// Before there were records, a volume had up to two empty files, ID.written and
// ID.fenced, and the run folder's generation was in a file named stamp. These
// are read and then removed. A release of that age thus finds no generation,
// and holds every volume's I/O for its fence time.
package intent
