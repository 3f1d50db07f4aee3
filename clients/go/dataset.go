package snapsync

import (
	"sync"
	"sync/atomic"
	"time"
)

// Dataset is a local copy of a dataset, which follows the nodes. It is safe for concurrent use.
// Reads take no lock and do no I/O.
type Dataset[T any] struct {
	state atomic.Pointer[state[T]]

	mu sync.Mutex
	// listeners is never modified below its length, so it can be read after mu is released.
	listeners []*listener[T]
}

// A state is all that readers can see. It is replaced as a whole.
type state[T any] struct {
	snapshot *Snapshot[T]
	// confirmed is when the source was last seen to have the snapshot's records.
	confirmed time.Time
	err       error
}

type listener[T any] struct{ call func(Change[T]) }

// Snapshot returns the version that is served now. Use it for reads that must agree with each other.
func (d *Dataset[T]) Snapshot() *Snapshot[T] {
	return d.state.Load().snapshot
}

// Get returns the record with the given key, and whether there is one.
func (d *Dataset[T]) Get(key string) (value T, ok bool) {
	// This repeats Snapshot.Get, because one more call measurably slows reads of a large dataset.
	if found, ok := d.state.Load().snapshot.records.Get(key); ok {
		return found.value, true
	}
	return value, false
}

// Len returns the number of records.
func (d *Dataset[T]) Len() int {
	return d.Snapshot().Len()
}

// Version returns the number of the version that is served.
func (d *Dataset[T]) Version() uint64 {
	return d.Snapshot().Version()
}

// Age returns the time since the source was last seen to have the records that are served.
func (d *Dataset[T]) Age() time.Duration {
	return time.Since(d.state.Load().confirmed)
}

// Err says why the dataset is not following now: a node failed or is stale, a version was
// rejected, or the client is closed. It is nil when all is well. Reads work in either case.
func (d *Dataset[T]) Err() error {
	return d.state.Load().err
}

// OnChange adds a listener, and returns a function that removes it.
//
// Listeners are called in order after each switch, on the goroutine that follows the dataset,
// so a slow one delays the next version. A listener's panic is logged, and harms nothing.
func (d *Dataset[T]) OnChange(call func(Change[T])) (remove func()) {
	added := &listener[T]{call}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.listeners = append(d.listeners, added)
	return func() { d.removeListener(added) }
}

func (d *Dataset[T]) removeListener(removed *listener[T]) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var kept []*listener[T]
	for _, l := range d.listeners {
		if l != removed {
			kept = append(kept, l)
		}
	}
	d.listeners = kept
}

func (d *Dataset[T]) currentListeners() []*listener[T] {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.listeners
}
