package model

import (
	"cmp"
	"context"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"math"
	"strings"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/convert"
	"github.com/npid-project/npid/poller"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// A passphrase serves only to get a volume's keys out of its header. From then on those are kept like any other
// volume's, with the header's layout, so a restart neither reads the header nor derives a key.

const luksField = encryptionField + ".luks2"

func isLUKS(spec *npidv1.VolumeSpec) bool { return spec.GetEncryption().GetLuks2() != nil }

// acceptLUKS checks a request for a LUKS2 volume, and moves what is only for this attach out of its spec.
func (m *Model) acceptLUKS(a *Attachment) (err error) {
	e, asked := a.spec.Encryption, a.asked.Encryption
	a.luks, e.Luks2, asked.Luks2, e.Layout = e.Luks2, new(npidv1.Luks2), new(npidv1.Luks2), asked.Layout
	switch size := a.luks.SectorBytes; {
	case a.secrets.Key != "" || a.secrets.Key2 != "" || e.Layout != npidv1.TweakLayout_TWEAK_LAYOUT_UNSPECIFIED:
		return Invalidf(luksField, "takes the key and the layout from the header; give neither")
	case (a.secrets.Passphrase == "") == (e.KeyRef == ""):
		return Invalidf(luksField, "needs either a passphrase or a key reference")
	case !a.luks.Format && (size != 0 || a.luks.RandomPassphrase):
		return Invalidf(luksField, "sector_bytes and random_passphrase need format")
	case size != 0 && size != 512 && size != 4096:
		return Invalidf(luksField+".sector_bytes", "want 512 or 4096")
	case a.luks.Format && a.spec.ReadOnly:
		return Invalidf(luksField+".format", "cannot write to a read-only volume")
	case e.KeyRef != "":
		return m.acceptKeyRef(a)
	}
	a.connection, err = parseConnection(connectionField+".", a.spec.Connection, a.secrets)
	return err
}

func costOf(random bool) luks.Cost {
	if random {
		return luks.Random
	}
	return luks.Guessable
}

func (m *Model) pollerFor(v *volume) *poller.Poller {
	pollers := m.parts.DataPath.Pollers
	return pollers[int(v.id[15])%len(pollers)]
}

// settledAt is when the writes that an earlier process had in flight can no longer land.
func (v *volume) settledAt() time.Time {
	return time.Now().Add(v.intents.Inherited(func(uint64, uint64, time.Duration) {}))
}

func (m *Model) storage(v *volume, opened *remote.Volume) convert.Storage {
	return convert.Storage{Device: opened, Poller: m.pollerFor(v), NotBefore: v.settledAt()}
}

// headerContext ends when the model closes. It needs no deadline, since each request and each derivation is bounded.
func (m *Model) headerContext(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(m.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

// withHeader reads a volume's header for use, and gives the error of either its kind.
func (m *Model) withHeader(ctx context.Context, v *volume, opened *remote.Volume, use func(context.Context, *luks.Header) error) error {
	ctx, cancel := m.headerContext(ctx)
	defer cancel()
	header, err := luks.Read(ctx, m.storage(v, opened))
	if err == nil {
		err = use(ctx, header)
	}
	return m.headerError(ctx, v, err)
}

func (m *Model) headerError(ctx context.Context, v *volume, err error) error {
	kind := Unreachable
	switch _, typed := errors.AsType[*Error](err); {
	case err == nil || typed:
		return err
	case m.ctx.Err() != nil:
		return ErrClosing
	case ctx.Err() != nil:
		kind = KindOf(ctx.Err())
	case errors.Is(err, luks.ErrPassphrase):
		kind = PermissionDenied
	case errors.Is(err, luks.ErrHasHeader):
		kind = AlreadyExists
	case errors.Is(err, luks.ErrNoHeader), errors.Is(err, luks.ErrUnsupported), errors.Is(err, luks.ErrRefused):
		kind = FailedPrecondition
	}
	return Errorf(kind, "volume %s: %s", remoteID(v.record.Spec), textOf(err))
}

func unlockHeader(ctx context.Context, header *luks.Header, passphrase string) (luks.Keys, error) {
	keys, err := header.Unlock(ctx, []byte(passphrase))
	if errors.Is(err, luks.ErrPassphrase) && strings.HasSuffix(passphrase, "\n") {
		err = errors.Join(err, errors.New("it ends with a line break, which counts as part of it"))
	}
	return keys, err
}

func checkValue(key []byte) string {
	parsed, err := crypto.NewKey(key[:len(key)/2], key[len(key)/2:])
	if err != nil {
		return "" // parseSecrets refuses such a key.
	}
	return parsed.CheckValue()
}

// setKeys puts a header's keys in a volume's record and secrets. The record has a rekey if there is a next key.
func (m *Model) setKeys(record *store.Volume, secrets *store.Secrets, keys luks.Keys) {
	half := len(keys.Key) / 2
	secrets.Key, secrets.Key2 = hex.EncodeToString(keys.Key[:half]), hex.EncodeToString(keys.Key[half:])
	secrets.NextKey = hex.EncodeToString(keys.Next)
	record.KeyBits, record.KeyCheck, record.Sealed = 8*half, checkValue(keys.Key), m.seal(record.Spec, *secrets)
	if keys.Next != nil {
		job := *cmp.Or(record.Job, &store.Job{BytesPerSecond: defaultJobRate})
		job.NextKeyCheck, record.Job = checkValue(keys.Next), &job
	} else if isRekey(record.Job) {
		record.Job = nil
	}
}

// luksKeys undoes setKeys, for secrets whose key has been parsed.
func luksKeys(secrets store.Secrets) (keys luks.Keys) {
	keys.Key, _ = hex.DecodeString(secrets.Key + secrets.Key2)
	if secrets.NextKey != "" {
		keys.Next, _ = hex.DecodeString(secrets.NextKey)
	}
	return keys
}

// connectLUKS formats or opens the header of a volume that is being attached, and builds its stack.
func (m *Model) connectLUKS(ctx context.Context, v *volume, opened *remote.Volume, wanted *Attachment) error {
	if options := wanted.luks; options.Format {
		if wanted.pin != "" {
			return Invalidf(keyCheckField, "cannot be known before the volume is formatted")
		}
		ctx, cancel := m.headerContext(ctx)
		defer cancel()
		sectorBytes := cmp.Or(int(options.SectorBytes), opened.Info().BlockBytes)
		format := luks.Format
		if wanted.spec.Compress {
			format = luks.FormatCompressed
		}
		header, keys, err := format(ctx, m.storage(v, opened), []byte(wanted.secrets.Passphrase), sectorBytes, costOf(options.RandomPassphrase))
		if err != nil {
			return m.headerError(ctx, v, err)
		}
		return m.adoptHeader(v, opened, wanted, header, keys)
	}
	return m.withHeader(ctx, v, opened, func(ctx context.Context, header *luks.Header) error {
		keys, err := unlockHeader(ctx, header, wanted.secrets.Passphrase)
		if err != nil {
			return err
		}
		if keys.Next != nil {
			if err := checkResumable(v.record, wanted); err != nil {
				return err
			}
		}
		return m.adoptHeader(v, opened, wanted, header, keys)
	})
}

func (m *Model) adoptHeader(v *volume, opened *remote.Volume, wanted *Attachment, header *luks.Header, keys luks.Keys) (err error) {
	if err := checkHeaderCompresses(wanted.spec, header); err != nil {
		return err
	}
	v.record.LUKS = new(header.Layout())
	m.setKeys(&v.record, &wanted.secrets, keys)
	if wanted.credentials, err = parseSecrets(v.record.Spec, wanted.secrets); err != nil {
		return err
	}
	v.stack, err = v.newStack(opened, wanted.credentials)
	return cmp.Or(err, checkPin(wanted.pin, v.record.KeyCheck))
}

// stackLUKS puts the cipher of a LUKS2 volume on s.
func (v *volume) stackLUKS(s *stack, keys luks.Keys, unverified bool) (err error) {
	if v.record.LUKS == nil || isRekey(v.record.Job) && keys.Next == nil {
		return Errorf(FailedPrecondition, "volume %s needs its passphrase", v.id)
	}
	if s.luks, err = convert.NewLUKSDevice(s.data, *v.record.LUKS, keys.Key); err != nil {
		return Errorf(Internal, "%v", err)
	}
	if s.data = s.luks; isRekey(v.record.Job) {
		s.rekeying = keys
	} else if unverified {
		s.unverified = keys.Key
	}
	return nil
}

// verifyHeader holds a disk's I/O until the header is seen to have the stored key. While npid was stopped, or since
// the backup that its state came from, the volume may have been rekeyed.
func (m *Model) verifyHeader(v *volume, disk *bdev.Disk) {
	key, layout, storage := v.stack.unverified, v.record.LUKS, m.storage(v, v.stack.remote)
	if v.stack.unverified = nil; key == nil {
		return
	}
	resume, _ := disk.Quiesce(m.ctx, 0, math.MaxUint64) // A disk that no host has used has nothing to wait for.
	verified := make(chan struct{})
	v.stack.verified = verified
	m.busy.Go(func() {
		for gone := false; !gone; gone = !m.sleep(storeRetry) || gone {
			var right bool
			header, err := luks.Read(m.ctx, storage)
			if err == nil {
				right, err = header.HasKey(m.ctx, key)
			}
			switch {
			case right && header.Layout() == *layout:
				m.parts.Descriptors.Remove(v.doubtName())
				resume()
				close(verified)
				return
			case err == nil || errors.Is(err, luks.ErrNoHeader) || errors.Is(err, luks.ErrUnsupported):
				const warning = "its I/O fails, because its LUKS2 header has changed since it was attached; detach it, and attach it again"
				v.log.Error(warning, zap.Error(err))
				m.publish(func() { v.headerWarning = warning })
				return
			}
			m.read(func() { gone = v.record.Detaching })
		}
	})
}

// checkPassphrase is for a request that repeats the attach of a volume.
func (m *Model) checkPassphrase(ctx context.Context, v *volume, passphrase string) error {
	switch {
	case !isLUKS(v.record.Spec):
		return Errorf(Invalid, "volume %s is not attached as a LUKS2 volume", v.id)
	case v.stack == nil || passphrase == "":
		return nil
	}
	return m.withHeader(ctx, v, v.stack.remote, func(ctx context.Context, header *luks.Header) error {
		_, err := unlockHeader(ctx, header, passphrase)
		return err
	})
}

// UnlockLUKS gives a locked LUKS2 volume its passphrase.
func (m *Model) UnlockLUKS(ctx context.Context, id uuid.UUID, passphrase []byte) (*npidv1.Volume, error) {
	return m.changeAttached(ctx, id, func(v *volume) error {
		if err := m.checkPassphrase(ctx, v, string(passphrase)); err != nil || v.stack != nil {
			return err
		}
		return m.unlockWith(v, store.Secrets{Passphrase: string(passphrase)})
	})
}

// recoverKeys gets the keys of a locked volume from its header, and keeps them for the next restart.
func (m *Model) recoverKeys(v *volume, opened *remote.Volume, secrets store.Secrets) (with credentials, err error) {
	err = m.withHeader(m.ctx, v, opened, func(ctx context.Context, header *luks.Header) error {
		keys, err := unlockHeader(ctx, header, secrets.Passphrase)
		if err != nil {
			return err
		}
		record := v.record
		if !v.hasKey(checkValue(keys.Key)) || header.Layout() != *record.LUKS || keys.Next != nil && !v.isRekeyingTo(keys.Next) {
			return Errorf(FailedPrecondition, "the header of volume %s has changed since it was attached; detach it, and attach it again", v.id)
		}
		m.setKeys(&record, &secrets, keys)
		if with, err = parseSecrets(record.Spec, secrets); err != nil {
			return err
		}
		return m.storeKeys(v, record, secrets)
	})
	return with, err
}

// storeKeys caches first. A cached key is used only if the record has its check value, as its key's or its next.
func (m *Model) storeKeys(v *volume, record store.Volume, secrets store.Secrets) error {
	if err := m.cacheKey(v, secrets); err != nil {
		return err
	}
	return m.storeRecord(v, record)
}

// hasKey also accepts the key that a rekey goes to, since the rekey may have ended just before a crash.
func (v *volume) hasKey(check string) bool {
	return check == v.record.KeyCheck || isRekey(v.record.Job) && check == v.record.Job.NextKeyCheck
}

// changeHeader lets change write the header of a LUKS2 volume that has no job.
func (m *Model) changeHeader(ctx context.Context, v *volume, change func(context.Context, *luks.Header) error) error {
	if !isLUKS(v.record.Spec) {
		return Errorf(FailedPrecondition, "volume %s has no LUKS2 header; move it to a volume that has one", v.id)
	}
	if err := cmp.Or(checkIdle(v), checkWritable(v.record), checkUnshared(v, "a change to its header")); err != nil {
		return err
	}
	return m.withHeader(ctx, v, v.stack.remote, change)
}

// AddPassphrase adds a keyslot.
func (m *Model) AddPassphrase(ctx context.Context, id uuid.UUID, r *npidv1.AddPassphraseRequest) (*npidv1.Volume, error) {
	return m.changeAttached(ctx, id, func(v *volume) error {
		return m.changeHeader(ctx, v, func(ctx context.Context, header *luks.Header) error {
			present, err := m.passphraseOrReferenced(ctx, v, r.Passphrase)
			if err != nil {
				return err
			}
			return header.AddPassphrase(ctx, present, r.NewPassphrase, costOf(r.RandomPassphrase))
		})
	})
}

func (m *Model) passphraseOrReferenced(ctx context.Context, v *volume, given []byte) ([]byte, error) {
	switch ref := v.record.Spec.Encryption.KeyRef; {
	case len(given) > 0:
		return given, nil
	case ref != "":
		return m.fetchMaterial(ctx, ref)
	}
	return nil, Invalidf("passphrase", "is needed, because npid keeps none")
}

// RemovePassphrase wipes the keyslots that a passphrase opens.
func (m *Model) RemovePassphrase(ctx context.Context, id uuid.UUID, r *npidv1.RemovePassphraseRequest) (*npidv1.Volume, error) {
	return m.changeAttached(ctx, id, func(v *volume) error {
		return m.changeHeader(ctx, v, func(ctx context.Context, header *luks.Header) error {
			if ref := v.record.Spec.Encryption.KeyRef; ref != "" {
				referenced, err := m.fetchMaterial(ctx, ref)
				if err != nil {
					return err
				}
				if subtle.ConstantTimeCompare(referenced, r.Passphrase) == 1 {
					return Errorf(FailedPrecondition, "that is the passphrase in %s, which unlocks volume %s after a reboot", ref, v.id)
				}
			}
			return header.RemovePassphrase(ctx, r.Passphrase)
		})
	})
}
