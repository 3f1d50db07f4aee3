package snapsync

import "snapsync/internal/hashtrie"

// Snapshot is one version of a dataset. It never changes, however long it is held.
//
// Snapshots and goroutines share their records, so do not modify what a record points to.
type Snapshot[T any] struct {
	Records[T]
	indexes map[*indexFunction[T]]indexData[T]
	// tables maps each *Table[R] to its *Snapshot[R].
	tables  map[any]any
	version uint64
	cursor  string
	deleted bool
}

// Records is a read-only map from keys to records. It never changes.
type Records[T any] struct {
	records hashtrie.Map[*record[T]]
}

// The map holds records by pointer, so that the cost of a change does not grow with the size of T.
type record[T any] struct {
	value T
	// textHash lets a record that arrives again unchanged be recognised without keeping its text.
	textHash uint64
}

// Get returns the record with the given key, and whether there is one.
func (s *Records[T]) Get(key string) (value T, ok bool) {
	if found, ok := s.records.Get(key); ok {
		return found.value, true
	}
	return value, false
}

// Len returns the number of records.
func (s *Records[T]) Len() int {
	return s.records.Len()
}

// Range calls visit for each record, in no fixed order, until it returns false.
func (s *Records[T]) Range(visit func(key string, value T) bool) {
	s.records.Range(func(key string, r *record[T]) bool { return visit(key, r.value) })
}

// Version returns the number of the version.
func (s *Snapshot[T]) Version() uint64 {
	return s.version
}

// Deleted reports whether an operator has deleted the dataset. The snapshot is then empty.
func (s *Snapshot[T]) Deleted() bool {
	return s.deleted
}

// Change describes a switch from one version to another.
type Change[T any] struct {
	Old, New *Snapshot[T]
	// Keys are the keys that were added, changed or deleted, in no fixed order. There may be none.
	// All listeners get the same slice, so do not modify it.
	Keys []string
}

// allKeys returns Keys, or all keys for the first version, which comes with no list of them.
func (c *Change[T]) allKeys() []string {
	if c.Old != nil {
		return c.Keys
	}
	keys := make([]string, 0, c.New.Len())
	c.New.Range(func(key string, _ T) bool {
		keys = append(keys, key)
		return true
	})
	return keys
}
