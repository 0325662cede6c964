package accel

// DriverStats counts what one channel has given to one driver. Sequences below
// the threshold and steps that fall back to software count as the inline driver's.
type DriverStats struct {
	Driver        string
	Sequences     uint64
	Operations    uint64 // steps, dropped copies included
	DroppedCopies uint64 // copies that a cipher step made needless
	Fallbacks     uint64 // steps that this driver lacks, and software ran
	BytesMoved    uint64 // copied or enciphered
	Failures      uint64
}

// Stats returns the counters of every driver that the channel has had, the inline driver first.
func (c *Channel) Stats() []DriverStats {
	all := make([]DriverStats, len(c.stats))
	for i, stats := range c.stats {
		all[i] = *stats
	}
	return all
}

func (c *Channel) statsOf(driver string) *DriverStats {
	for _, stats := range c.stats {
		if stats.Driver == driver {
			return stats
		}
	}
	c.stats = append(c.stats, &DriverStats{Driver: driver})
	return c.stats[len(c.stats)-1]
}

func (d *DriverStats) add(s *Sequence, some stages) {
	d.Sequences++
	d.Operations += uint64(len(s.stepsOf(some)))
	if some&moveStage != 0 {
		d.BytesMoved += uint64(s.size)
		if s.region != nil && s.cipherOp != 0 {
			d.DroppedCopies++
		}
	}
}
