// Package hashtrie provides an immutable map with string keys.
//
// The map is a trie over the bits of the key's hash, and each leaf is a small hash table with
// linear probing. A change copies one leaf and the branches above it. A full leaf splits by
// itself, so no change ever rehashes the whole map.
//
// The leaves hold hundreds of keys so that there are few branches: about 200 KB for a million keys,
// which stays in the processor's cache. Smaller leaves would make changes cheaper, but with a quarter
// of this size, reads of a million keys were about a fifth slower.
package hashtrie

import "hash/maphash"

const (
	branchBits = 6
	branchSize = 1 << branchBits
	// Branches use the low bits of a hash, and leaves use the bits from this one upwards.
	leafShift = 30
	// A leaf's size is a power of two. It doubles from minSlots to maxSlots, and then it splits.
	minSlots = 4
	maxSlots = 512
)

var seed = maphash.MakeSeed()

// hashOf never returns zero, because zero marks an empty slot.
func hashOf(key string) uint64 {
	return maphash.String(seed, key) | 1<<63
}

// Map is an immutable map. The zero value is empty.
type Map[V any] struct {
	root node[V]
	size int
}

// A node is a branch if it has children, and a leaf otherwise.
type node[V any] struct {
	children *[branchSize]node[V]
	slots    []slot[V]
	used     int
	// owner identifies the builder that allocated children or slots. Only it may write to them.
	owner uint64
}

type slot[V any] struct {
	hash  uint64
	key   string
	value V
}

// Len returns the number of keys.
func (m *Map[V]) Len() int {
	return m.size
}

// Get returns the value of key, and whether the map has it.
func (m *Map[V]) Get(key string) (value V, ok bool) {
	hash := hashOf(key)
	n := &m.root
	for path := hash; n.children != nil; path >>= branchBits {
		n = &n.children[path%branchSize]
	}
	if n.used == 0 {
		return value, false
	}
	// This repeats probe, which the compiler does not inline. With fewer instructions for each read,
	// the processor overlaps the memory accesses of more reads.
	slots := n.slots
	mask := uint64(len(slots) - 1)
	for i := hash >> leafShift; ; i++ {
		s := &slots[i&mask]
		if s.hash == hash && s.key == key {
			return s.value, true
		}
		if s.hash == 0 {
			return value, false
		}
	}
}

// Range calls visit for each key, in no fixed order, until it returns false.
func (m *Map[V]) Range(visit func(key string, value V) bool) {
	m.root.walk(visit)
}

// probe returns the index of the slot that has key, or else of the empty slot where it belongs.
func (n *node[V]) probe(hash uint64, key string) int {
	mask := len(n.slots) - 1
	for i := int(hash>>leafShift) & mask; ; i = (i + 1) & mask {
		if s := &n.slots[i]; s.hash == 0 || s.hash == hash && s.key == key {
			return i
		}
	}
}

// walk reports whether visit returned true every time.
func (n *node[V]) walk(visit func(string, V) bool) bool {
	if n.children != nil {
		for i := range n.children {
			if !n.children[i].walk(visit) {
				return false
			}
		}
	}
	for _, s := range n.slots {
		if s.hash != 0 && !visit(s.key, s.value) {
			return false
		}
	}
	return true
}
