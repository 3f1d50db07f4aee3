package hashtrie

import "sync/atomic"

var lastOwner atomic.Uint64

// Builder makes a new map from an old one. It copies a node when it first changes it, and then
// changes the copy in place. It is not safe for concurrent use.
type Builder[V any] struct {
	next  Map[V]
	owner uint64
}

// Builder returns a builder that starts with the contents of m.
func (m *Map[V]) Builder() *Builder[V] {
	return &Builder[V]{next: *m, owner: lastOwner.Add(1)}
}

// Map returns the map as built so far. Later changes do not affect it.
func (b *Builder[V]) Map() Map[V] {
	b.owner = lastOwner.Add(1)
	return b.next
}

// Set adds key, or replaces its value.
func (b *Builder[V]) Set(key string, value V) {
	if b.insert(&b.next.root, 0, slot[V]{hashOf(key), key, value}) {
		b.next.size++
	}
}

// Delete removes key, and reports whether it was there.
func (b *Builder[V]) Delete(key string) bool {
	if _, ok := b.next.Get(key); !ok {
		return false
	}
	hash := hashOf(key)
	leaf, _ := b.ownLeaf(&b.next.root, 0, hash)
	leaf.remove(leaf.probe(hash, key))
	b.next.size--
	return true
}

// insert stores s below n, whose ancestors have used shift bits of the hash.
// It reports whether the key is new.
func (b *Builder[V]) insert(n *node[V], shift int, s slot[V]) bool {
	leaf, shift := b.ownLeaf(n, shift, s.hash)
	if leaf.used >= len(leaf.slots)*3/4 {
		b.grow(leaf, shift)
		return b.insert(leaf, shift, s)
	}
	target := &leaf.slots[leaf.probe(s.hash, s.key)]
	isNew := target.hash == 0
	if isNew {
		leaf.used++
	}
	*target = s
	return isNew
}

// ownLeaf makes the path from n to the leaf for hash writable. It returns that leaf and its shift.
func (b *Builder[V]) ownLeaf(n *node[V], shift int, hash uint64) (*node[V], int) {
	for ; n.children != nil; shift += branchBits {
		if n.owner != b.owner {
			children := *n.children
			n.children = &children
			n.owner = b.owner
		}
		n = &n.children[(hash>>shift)%branchSize]
	}
	if n.owner != b.owner {
		n.slots = append([]slot[V](nil), n.slots...)
		n.owner = b.owner
	}
	return n, shift
}

// grow replaces a full leaf with a larger leaf, or with a branch.
func (b *Builder[V]) grow(leaf *node[V], shift int) {
	old := leaf.slots
	*leaf = node[V]{owner: b.owner}
	switch {
	case len(old) == 0:
		leaf.slots = make([]slot[V], minSlots)
	case len(old) < maxSlots || shift >= leafShift:
		leaf.slots = make([]slot[V], 2*len(old))
	default:
		leaf.children = new([branchSize]node[V])
	}
	for _, s := range old {
		if s.hash != 0 {
			b.insert(leaf, shift, s)
		}
	}
}

// remove empties a slot of a leaf.
func (n *node[V]) remove(index int) {
	n.slots[index] = slot[V]{}
	n.used--
	// A probe stops at an empty slot, so the keys that follow the new gap must be placed again.
	mask := len(n.slots) - 1
	for i := (index + 1) & mask; n.slots[i].hash != 0; i = (i + 1) & mask {
		moved := n.slots[i]
		n.slots[i] = slot[V]{}
		n.slots[n.probe(moved.hash, moved.key)] = moved
	}
}
