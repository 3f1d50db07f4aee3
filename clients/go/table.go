package snapsync

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

var tableName = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

// Table gives a type to the records whose keys start with its name and a colon.
// It holds no data, so datasets may share it.
type Table[R any] struct {
	name    string
	options Options[R]
}

// AnyTable is a *Table, whatever the type of its records. T is always any.
type AnyTable[T any] interface {
	tableName() string
	decode(text []byte) (T, error)
	// update returns the table's view of change.New, which differs from change.Old in keys.
	update(change *Change[T], keys []string) (any, error)
}

// NewTable returns a table for Options.Tables. The options apply to this table's records alone.
func NewTable[R any](name string, options Options[R]) *Table[R] {
	return &Table[R]{name, options.withDefaults()}
}

// At returns the table's records in a snapshot, by their keys without the table's name.
// It panics if the dataset was not opened with this table.
func (t *Table[R]) At(snapshot *Snapshot[any]) *Snapshot[R] {
	view, ok := snapshot.tables[t].(*Snapshot[R])
	if !ok {
		panic(fmt.Sprintf("snapsync: the dataset was not opened with the table %q", t.name))
	}
	return view
}

func (t *Table[R]) tableName() string {
	return t.name
}

func (t *Table[R]) decode(text []byte) (any, error) {
	return t.options.Decode(text)
}

func (t *Table[R]) update(change *Change[any], keys []string) (any, error) {
	own := &Change[R]{Old: new(Snapshot[R])}
	if change.Old != nil {
		own.Old = t.At(change.Old)
	}
	records := own.Old.records.Builder()
	for _, key := range keys {
		table, shortKey, ok := strings.Cut(key, ":")
		if !ok || table != t.name {
			continue
		}
		own.Keys = append(own.Keys, shortKey)
		if value, ok := change.New.Get(key); ok {
			// The assertion fails only for a nil interface, which is then the right value.
			typed, _ := value.(R)
			records.Set(shortKey, &record[R]{value: typed})
		} else {
			records.Delete(shortKey)
		}
	}
	own.New = &Snapshot[R]{Records: Records[R]{records.Map()}, version: change.New.version, deleted: change.New.deleted}
	return own.New, t.options.complete(own)
}

// buildTables gives the new snapshot of a change its tables.
func buildTables[T any](tables []AnyTable[T], change *Change[T]) error {
	if len(tables) == 0 {
		return nil
	}
	keys := change.allKeys()
	change.New.tables = map[any]any{}
	for _, table := range tables {
		view, err := table.update(change, keys)
		if err != nil {
			return fmt.Errorf("table %q: %w", table.tableName(), err)
		}
		change.New.tables[table] = view
	}
	return nil
}

// decodeRecord uses the decoder of the key's table, or Decode if there are no tables.
func (o Options[T]) decodeRecord(key string, text []byte) (T, error) {
	if len(o.Tables) == 0 {
		return o.Decode(text)
	}
	name, _, hasTable := strings.Cut(key, ":")
	for _, table := range o.Tables {
		if hasTable && table.tableName() == name {
			return table.decode(text)
		}
	}
	// The records of other tables stay text, so they cannot reject a version.
	return any(string(text)).(T), nil
}

func (o Options[T]) checkTables() error {
	if len(o.Tables) > 0 && (o.Decode != nil || len(o.Indexes) > 0) {
		return errors.New("snapsync: with Tables, set Decode and Indexes on each table instead")
	}
	seen := map[string]bool{}
	for _, table := range o.Tables {
		name := table.tableName()
		if !tableName.MatchString(name) || seen[name] {
			return fmt.Errorf("snapsync: the table name %q must be unique and match %v", name, tableName)
		}
		seen[name] = true
	}
	return nil
}
