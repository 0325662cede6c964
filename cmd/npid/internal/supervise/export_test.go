package supervise

var Tick = &tick
