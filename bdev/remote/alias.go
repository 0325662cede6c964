package remote

// sameNamespace reports whether two identities describe one namespace, which may have been attached by its NGUID
// and by its UUID.
func (id *Identity) sameNamespace(other *Identity) bool {
	var matches bool
	for _, pair := range [][2][16]byte{{id.NGUID, other.NGUID}, {id.UUID, other.UUID}} {
		if pair[0] != [16]byte{} && pair[1] != [16]byte{} {
			if matches = pair[0] == pair[1]; !matches {
				return false
			}
		}
	}
	return matches && id.SubNQN == other.SubNQN
}

// openAs returns the volume that is open, or still closing, on identity's namespace by another id than own.
func (f *Fabric) openAs(identity *Identity, own [16]byte) *Volume {
	for _, id := range [][16]byte{identity.NGUID, identity.UUID} {
		if v := f.volumes[id]; v != nil && id != own && identity.sameNamespace(&v.identity) {
			return v
		}
	}
	return nil
}

// joinTwin serves a namespace that the first release attached by both its ids. Neither host may lose its disk, so
// both volumes stay, and each waits for the other's write fences.
func (v *Volume) joinTwin() {
	if twin := v.fabric.openAs(&v.identity, v.spec.ID); twin != nil {
		v.fences.join(&twin.fences)
	}
}
