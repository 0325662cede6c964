package npictl

import "testing"

func TestASharedVolumeGoesOnSeveralDevices(t *testing.T) {
	r := newRig(t)
	for _, device := range []string{"pf0vf0", "pf0vf1"} {
		r.expect("device create "+device, 0)
		r.expect("volume attach $V1 --discovery $TARGET --shared -d "+device, 0, "shared")
	}
	r.writeThrough(make([]byte, 4096))
	r.expect("volume show $V1", 0, "read-write, shared")

	r.write("site.yaml", r.output("export"))
	second := newRig(t)
	second.expect(r.expand("apply -f $DIR/site.yaml"), 0)
	second.writeThrough(make([]byte, 4096))
}
