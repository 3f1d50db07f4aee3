package snapsync

import (
	"fmt"
	"reflect"
	"strconv"

	"snapsync/internal/hashtrie"
)

// IndexValue lists the types by which an Index can group records.
type IndexValue interface {
	~string | ~bool | ~int | ~int8 | ~int16 | ~int32 | ~int64 | ~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64
}

// Index groups records by the value of a function. It holds no data, so datasets may share it.
type Index[T any, V IndexValue] struct {
	function indexFunction[T]
}

// AnyIndex is an *Index of records of type T, whatever the type of its values.
type AnyIndex[T any] interface {
	definition() *indexFunction[T]
}

// An indexFunction is an index without the type of its values. Its address identifies the index.
type indexFunction[T any] struct {
	name    string
	valueOf func(T) (string, bool)
}

// NewIndex returns an index for Options.Indexes. Its name appears in errors.
//
// valueOf is called once for each new or changed record, and returns false to leave it out.
// If it panics, the version is rejected.
func NewIndex[T any, V IndexValue](name string, valueOf func(T) (V, bool)) *Index[T, V] {
	return &Index[T, V]{indexFunction[T]{name, func(record T) (string, bool) {
		value, ok := valueOf(record)
		return encodeValue(value), ok
	}}}
}

func (i *Index[T, V]) definition() *indexFunction[T] {
	return &i.function
}

// Find returns the snapshot's records that have the given value. There may be none.
// It panics if the dataset was not opened with this index.
func (i *Index[T, V]) Find(snapshot *Snapshot[T], value V) *Records[T] {
	data, ok := snapshot.indexes[&i.function]
	if !ok {
		panic(fmt.Sprintf("snapsync: the dataset was not opened with the index %q", i.function.name))
	}
	if group, ok := data.groups.Get(encodeValue(value)); ok {
		return group
	}
	return new(Records[T])
}

// encodeValue returns a different text for each value of V. It ignores any String method of V.
func encodeValue[V IndexValue](value V) string {
	switch v := reflect.ValueOf(value); {
	case v.CanInt():
		return strconv.FormatInt(v.Int(), 10)
	case v.CanUint():
		return strconv.FormatUint(v.Uint(), 10)
	case v.Kind() == reflect.Bool:
		return strconv.FormatBool(v.Bool())
	default:
		return v.String()
	}
}

// indexData is one index at one version. The zero value is empty.
type indexData[T any] struct {
	groups hashtrie.Map[*Records[T]]
	// values has each key's value, because the function might answer differently if asked again.
	values hashtrie.Map[string]
}

// update returns the index of records, which differ in the given keys from those that old has.
func (f *indexFunction[T]) update(old indexData[T], records *Records[T], keys []string) (indexData[T], error) {
	values := old.values.Builder()
	changed := map[string]*hashtrie.Builder[*record[T]]{}
	groupOf := func(value string) *hashtrie.Builder[*record[T]] {
		if changed[value] == nil {
			group, ok := old.groups.Get(value)
			if !ok {
				group = new(Records[T])
			}
			changed[value] = group.records.Builder()
		}
		return changed[value]
	}

	for _, key := range keys {
		if value, ok := old.values.Get(key); ok {
			groupOf(value).Delete(key)
			values.Delete(key)
		}
		current, ok := records.records.Get(key)
		if !ok {
			continue
		}
		var value string
		if err := catchPanic(func() error { value, ok = f.valueOf(current.value); return nil }); err != nil {
			return old, fmt.Errorf("index %q, record %.40q: %w", f.name, key, err)
		}
		if ok {
			groupOf(value).Set(key, current)
			values.Set(key, value)
		}
	}

	groups := old.groups.Builder()
	for value, builder := range changed {
		if group := (&Records[T]{builder.Map()}); group.Len() > 0 {
			groups.Set(value, group)
		} else {
			groups.Delete(value)
		}
	}
	return indexData[T]{groups.Map(), values.Map()}, nil
}

// buildIndexes gives the new snapshot of a change its indexes.
func buildIndexes[T any](indexes []AnyIndex[T], change *Change[T]) error {
	if len(indexes) == 0 {
		return nil
	}
	var old map[*indexFunction[T]]indexData[T]
	if change.Old != nil {
		old = change.Old.indexes
	}
	keys := change.allKeys()

	change.New.indexes = map[*indexFunction[T]]indexData[T]{}
	for _, index := range indexes {
		function := index.definition()
		data, err := function.update(old[function], &change.New.Records, keys)
		if err != nil {
			return err
		}
		change.New.indexes[function] = data
	}
	return nil
}
