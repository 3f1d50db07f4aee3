package snapsync.client;

import java.util.Arrays;
import java.util.BitSet;
import java.util.Iterator;
import java.util.Map;
import java.util.NoSuchElementException;

/**
 * An immutable hash map, whose edited copies share nearly all their memory with it.
 *
 * <p>It is split into 1,024 segments, and each is a chained hash table like {@code HashMap}. The
 * list of segments stays in the CPU's cache, so a read misses that cache as often as it does in a
 * {@code HashMap}. A hash trie would add a miss for each of its lower levels. An edit copies the
 * list and one segment's table, which is 16 KB for a million keys. Each segment grows and shrinks
 * alone, so no edit rehashes a large map.
 *
 * <p>An index has many small maps, so a map starts with one segment, and then has 32.
 */
final class PersistentMap<K, V> implements Iterable<Map.Entry<K, V>> {
    private static final int SEGMENT_BITS = 10;
    private static final int SEGMENTS = 1 << SEGMENT_BITS;
    /** A small map gets this many times as many segments once they pass the limit on average. */
    private static final int SEGMENT_GROWTH = 32;
    private static final int SEGMENT_SIZE_LIMIT = 128;
    /** 2^32 divided by the golden ratio. It spreads similar hash codes over all segments. */
    private static final int HASH_MULTIPLIER = 0x9E3779B9;

    /** The table of each segment. Its length is a power of two. */
    private final Link<K, V>[][] tables;
    private final int[] segmentSizes;
    private final int size;

    /**
     * An entry in a bucket's chain. The fingerprint is a number that the caller stores with the
     * value. A wrapper around both would cost each read one more cache miss.
     */
    private record Link<K, V>(int hash, K key, V value, long fingerprint, Link<K, V> next) {
        Link<K, V> withNext(Link<K, V> other) {
            return new Link<>(hash, key, value, fingerprint, other);
        }
    }

    private PersistentMap(Link<K, V>[][] tables, int[] segmentSizes, int size) {
        this.tables = tables;
        this.segmentSizes = segmentSizes;
        this.size = size;
    }

    static <K, V> PersistentMap<K, V> empty() {
        return empty(1);
    }

    @SuppressWarnings("unchecked")
    private static <K, V> PersistentMap<K, V> empty(int segments) {
        Link<K, V>[][] tables = (Link<K, V>[][]) new Link<?, ?>[segments][];
        Arrays.fill(tables, newTable(1));
        return new PersistentMap<>(tables, new int[segments], 0);
    }

    int size() {
        return size;
    }

    V get(Object key) {
        Link<K, V> link = find(tables, key);
        return link == null ? null : link.value;
    }

    /** Returns the key's value if it was stored with this fingerprint, and otherwise null. */
    V getIfUnchanged(K key, long fingerprint) {
        Link<K, V> link = find(tables, key);
        return link != null && link.fingerprint == fingerprint ? link.value : null;
    }

    Builder<K, V> toBuilder() {
        return new Builder<>(this);
    }

    @Override
    public Iterator<Map.Entry<K, V>> iterator() {
        return new Iterator<>() {
            private int remaining = size;
            private int segment;
            private int bucket;
            private Link<K, V> link;

            @Override
            public boolean hasNext() {
                return remaining > 0;
            }

            @Override
            public Map.Entry<K, V> next() {
                if (!hasNext()) {
                    throw new NoSuchElementException();
                }
                while (link == null) {
                    if (bucket == tables[segment].length) {
                        segment++;
                        bucket = 0;
                    }
                    link = tables[segment][bucket++];
                }
                Map.Entry<K, V> entry = Map.entry(link.key, link.value);
                link = link.next;
                remaining--;
                return entry;
            }
        };
    }

    private static <K, V> Link<K, V> find(Link<K, V>[][] tables, Object key) {
        int hash = key.hashCode();
        Link<K, V>[] table = tables[segmentOf(hash, tables)];
        Link<K, V> link = table[bucketOf(hash, table)];
        while (link != null && !(link.hash == hash && link.key.equals(key))) {
            link = link.next;
        }
        return link;
    }

    private static int segmentOf(int hash, Link<?, ?>[][] tables) {
        return ((hash * HASH_MULTIPLIER) >>> (Integer.SIZE - SEGMENT_BITS)) & (tables.length - 1);
    }

    private static int bucketOf(int hash, Link<?, ?>[] table) {
        return (hash ^ (hash >>> 16)) & (table.length - 1);
    }

    @SuppressWarnings("unchecked")
    private static <K, V> Link<K, V>[] newTable(int length) {
        return (Link<K, V>[]) new Link<?, ?>[length];
    }

    /** Edits a copy of a map. It must not be used after {@link #build()}. */
    static final class Builder<K, V> {
        private Link<K, V>[][] tables;
        private int[] segmentSizes;
        /** The segments whose tables this builder has copied, and so may change in place. */
        private final BitSet copied = new BitSet();
        private int size;

        private Builder(PersistentMap<K, V> original) {
            startFrom(original);
        }

        void put(K key, V value) {
            put(key, value, 0);
        }

        void put(K key, V value, long fingerprint) {
            remove(key);
            int hash = key.hashCode();
            int segment = segmentOf(hash, tables);
            Link<K, V>[] table = writableTable(segment);
            int bucket = bucketOf(hash, table);
            table[bucket] = new Link<>(hash, key, value, fingerprint, table[bucket]);
            adjustSize(segment, 1);
            if (tables.length < SEGMENTS && size > tables.length * SEGMENT_SIZE_LIMIT) {
                addSegments();
            }
        }

        /** Removes a key, and returns whether it was there. */
        boolean remove(K key) {
            Link<K, V> removed = find(tables, key);
            if (removed == null) {
                return false;
            }
            int segment = segmentOf(removed.hash, tables);
            Link<K, V>[] table = writableTable(segment);
            int bucket = bucketOf(removed.hash, table);
            // Older maps share the chain, so the links before the removed one are copied.
            Link<K, V> chain = removed.next;
            for (Link<K, V> link = table[bucket]; link != removed; link = link.next) {
                chain = link.withNext(chain);
            }
            table[bucket] = chain;
            adjustSize(segment, -1);
            return true;
        }

        PersistentMap<K, V> build() {
            return new PersistentMap<>(tables, segmentSizes, size);
        }

        private void startFrom(PersistentMap<K, V> original) {
            tables = original.tables.clone();
            segmentSizes = original.segmentSizes.clone();
            size = original.size;
            copied.clear();
        }

        private void addSegments() {
            Link<K, V>[][] oldTables = tables;
            startFrom(empty(oldTables.length * SEGMENT_GROWTH));
            for (Link<K, V>[] table : oldTables) {
                for (Link<K, V> chain : table) {
                    for (Link<K, V> link = chain; link != null; link = link.next) {
                        put(link.key, link.value, link.fingerprint);
                    }
                }
            }
        }

        private Link<K, V>[] writableTable(int segment) {
            if (!copied.get(segment)) {
                copied.set(segment);
                tables[segment] = tables[segment].clone();
            }
            return tables[segment];
        }

        /** Counts a key, and keeps the segment's table between 1/8 and 3/4 full. */
        private void adjustSize(int segment, int difference) {
            size += difference;
            segmentSizes[segment] += difference;
            int buckets = tables[segment].length;
            if (segmentSizes[segment] > buckets * 3 / 4) {
                rehash(segment, buckets * 2);
            } else if (segmentSizes[segment] < buckets / 8) {
                rehash(segment, buckets / 2);
            }
        }

        private void rehash(int segment, int buckets) {
            Link<K, V>[] table = newTable(buckets);
            for (Link<K, V> chain : tables[segment]) {
                for (Link<K, V> link = chain; link != null; link = link.next) {
                    int bucket = bucketOf(link.hash, table);
                    Link<K, V> next = table[bucket];
                    table[bucket] = link.next == next ? link : link.withNext(next);
                }
            }
            tables[segment] = table;
        }
    }
}
