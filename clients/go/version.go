package snapsync

import (
	"errors"
	"fmt"
	"hash/maphash"
	"strings"

	"snapsync/internal/cache"
	"snapsync/internal/feed"
	"snapsync/internal/hashtrie"
)

const maxReasonBytes = 300

var (
	errWrongSize = errors.New("the answer leads to the wrong number of records")
	textSeed     = maphash.MakeSeed()
)

// A rejection says that Decode, an index or Validate refused a version.
type rejection struct {
	version uint64
	cursor  string
	cause   error
}

func (r *rejection) Error() string {
	return fmt.Sprintf("rejected version %d: %v", r.version, r.cause)
}

func (r *rejection) Unwrap() error {
	return r.cause
}

// reason returns the text for the node.
func (r *rejection) reason() string {
	reason := r.cause.Error()
	if len(reason) > maxReasonBytes {
		reason = reason[:maxReasonBytes]
	}
	return strings.ToValidUTF8(reason, "")
}

// build makes and validates the version to which an answer leads from old, which may be nil.
// It copies the answer's lines to recording. The error is a *rejection only if the answer was whole.
func (o Options[T]) build(old *Snapshot[T], answer *feed.Reader, recording cache.Recording) (*Change[T], error) {
	header := answer.Header
	next := newVersionBuilder(old, header.Full, o.decodeRecord)
	var decodeErr error
	err := answer.Each(func(line feed.Line) {
		if decodeErr == nil {
			recording.Write(line)
			decodeErr = next.apply(line)
		}
	})
	if err != nil {
		return nil, err
	}
	if decodeErr != nil {
		return nil, &rejection{header.Version, header.Cursor, decodeErr}
	}

	change := next.finish(header.Version, header.Cursor)
	if size := change.New.Len(); size != header.Records {
		return nil, fmt.Errorf("%w: %d, and not %d", errWrongSize, size, header.Records)
	}
	return o.check(change)
}

// buildDeleted makes and validates the empty version that says that the dataset is deleted.
func (o Options[T]) buildDeleted(old *Snapshot[T], version uint64, cursor string) (*Change[T], error) {
	change := newVersionBuilder(old, true, o.decodeRecord).finish(version, cursor)
	change.New.deleted = true
	return o.check(change)
}

// check completes the new snapshot and returns change, unless the caller's code rejects it.
func (o Options[T]) check(change *Change[T]) (*Change[T], error) {
	if err := o.complete(change); err != nil {
		return nil, &rejection{change.New.version, change.New.cursor, err}
	}
	return change, nil
}

// complete builds the indexes and tables of the new snapshot, and validates it.
func (o Options[T]) complete(change *Change[T]) error {
	if err := buildIndexes(o.Indexes, change); err != nil {
		return err
	}
	if err := buildTables(o.Tables, change); err != nil {
		return err
	}
	return catchPanic(func() error { return o.Validate(change.New) })
}

// A versionBuilder builds a new version beside the old one, and notes the keys that differ.
type versionBuilder[T any] struct {
	old     *Snapshot[T] // It is nil for the first version, whose keys nobody needs.
	full    bool
	decode  func(string, []byte) (T, error)
	records *hashtrie.Builder[*record[T]]
	keys    []string
}

func newVersionBuilder[T any](old *Snapshot[T], full bool, decode func(string, []byte) (T, error)) *versionBuilder[T] {
	var start hashtrie.Map[*record[T]]
	if !full {
		start = old.records
	}
	return &versionBuilder[T]{old: old, full: full, decode: decode, records: start.Builder()}
}

func (b *versionBuilder[T]) apply(line feed.Line) error {
	if line.Value == nil {
		if b.records.Delete(line.Key) {
			b.keys = append(b.keys, line.Key)
		}
		return nil
	}

	textHash := maphash.Bytes(textSeed, line.Value)
	if b.old != nil {
		if known, ok := b.old.records.Get(line.Key); ok && known.textHash == textHash {
			b.records.Set(line.Key, known)
			return nil
		}
		b.keys = append(b.keys, line.Key)
	}
	decoded := &record[T]{textHash: textHash}
	err := catchPanic(func() (err error) {
		decoded.value, err = b.decode(line.Key, line.Value)
		return err
	})
	if err != nil {
		// The key is shortened so that the cause still fits in the reason that the node keeps.
		return fmt.Errorf("record %.40q: %w", line.Key, err)
	}
	b.records.Set(line.Key, decoded)
	return nil
}

func (b *versionBuilder[T]) finish(version uint64, cursor string) *Change[T] {
	next := &Snapshot[T]{Records: Records[T]{b.records.Map()}, version: version, cursor: cursor}
	if b.full && b.old != nil {
		// A full answer deletes keys by leaving them out.
		b.old.records.Range(func(key string, _ *record[T]) bool {
			if _, kept := next.records.Get(key); !kept {
				b.keys = append(b.keys, key)
			}
			return true
		})
	}
	return &Change[T]{Old: b.old, New: next, Keys: b.keys}
}

// catchPanic runs the caller's own code, and turns its panic into an error.
func catchPanic(call func() error) (err error) {
	// The result of recover cannot tell whether there was a panic, because its value may be nil.
	panicked := true
	defer func() {
		if panicked {
			err = fmt.Errorf("panic: %v", recover())
		}
	}()
	err = call()
	panicked = false
	return err
}
