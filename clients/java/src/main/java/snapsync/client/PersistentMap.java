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
 * alone, so no edit rehashes the whole map.
 */
final class PersistentMap<V> implements Iterable<Map.Entry<String, V>> {
    private static final int SEGMENT_BITS = 10;
    private static final int SEGMENTS = 1 << SEGMENT_BITS;
    /** 2^32 divided by the golden ratio. It spreads similar hash codes over all segments. */
    private static final int HASH_MULTIPLIER = 0x9E3779B9;

    /** The table of each segment. Its length is a power of two. */
    private final Link<V>[][] tables;
    private final int[] segmentSizes;
    private final int size;

    /**
     * An entry in a bucket's chain. The fingerprint is a number that the caller stores with the
     * value. A wrapper around both would cost each read one more cache miss.
     */
    private record Link<V>(int hash, String key, V value, long fingerprint, Link<V> next) {
        Link<V> withNext(Link<V> other) {
            return new Link<>(hash, key, value, fingerprint, other);
        }
    }

    private PersistentMap(Link<V>[][] tables, int[] segmentSizes, int size) {
        this.tables = tables;
        this.segmentSizes = segmentSizes;
        this.size = size;
    }

    @SuppressWarnings("unchecked")
    static <V> PersistentMap<V> empty() {
        Link<V>[][] tables = (Link<V>[][]) new Link<?>[SEGMENTS][];
        Arrays.fill(tables, newTable(1));
        return new PersistentMap<>(tables, new int[SEGMENTS], 0);
    }

    int size() {
        return size;
    }

    V get(String key) {
        Link<V> link = find(tables, key);
        return link == null ? null : link.value;
    }

    /** Returns the key's value if it was stored with this fingerprint, and otherwise null. */
    V getIfUnchanged(String key, long fingerprint) {
        Link<V> link = find(tables, key);
        return link != null && link.fingerprint == fingerprint ? link.value : null;
    }

    Builder<V> toBuilder() {
        return new Builder<>(this);
    }

    @Override
    public Iterator<Map.Entry<String, V>> iterator() {
        return new Iterator<>() {
            private int remaining = size;
            private int segment;
            private int bucket;
            private Link<V> link;

            @Override
            public boolean hasNext() {
                return remaining > 0;
            }

            @Override
            public Map.Entry<String, V> next() {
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
                Map.Entry<String, V> entry = Map.entry(link.key, link.value);
                link = link.next;
                remaining--;
                return entry;
            }
        };
    }

    private static <V> Link<V> find(Link<V>[][] tables, String key) {
        int hash = key.hashCode();
        Link<V>[] table = tables[segmentOf(hash)];
        Link<V> link = table[bucketOf(hash, table)];
        while (link != null && !(link.hash == hash && link.key.equals(key))) {
            link = link.next;
        }
        return link;
    }

    private static int segmentOf(int hash) {
        return (hash * HASH_MULTIPLIER) >>> (Integer.SIZE - SEGMENT_BITS);
    }

    private static int bucketOf(int hash, Link<?>[] table) {
        return (hash ^ (hash >>> 16)) & (table.length - 1);
    }

    @SuppressWarnings("unchecked")
    private static <V> Link<V>[] newTable(int length) {
        return (Link<V>[]) new Link<?>[length];
    }

    /** Edits a copy of a map. It must not be used after {@link #build()}. */
    static final class Builder<V> {
        private final Link<V>[][] tables;
        private final int[] segmentSizes;
        /** The segments whose tables this builder has copied, and so may change in place. */
        private final BitSet copied = new BitSet(SEGMENTS);
        private int size;

        private Builder(PersistentMap<V> original) {
            tables = original.tables.clone();
            segmentSizes = original.segmentSizes.clone();
            size = original.size;
        }

        void put(String key, V value, long fingerprint) {
            remove(key);
            int hash = key.hashCode();
            int segment = segmentOf(hash);
            Link<V>[] table = writableTable(segment);
            int bucket = bucketOf(hash, table);
            table[bucket] = new Link<>(hash, key, value, fingerprint, table[bucket]);
            adjustSize(segment, 1);
        }

        /** Removes a key, and returns whether it was there. */
        boolean remove(String key) {
            Link<V> removed = find(tables, key);
            if (removed == null) {
                return false;
            }
            int segment = segmentOf(removed.hash);
            Link<V>[] table = writableTable(segment);
            int bucket = bucketOf(removed.hash, table);
            // Older maps share the chain, so the links before the removed one are copied.
            Link<V> chain = removed.next;
            for (Link<V> link = table[bucket]; link != removed; link = link.next) {
                chain = link.withNext(chain);
            }
            table[bucket] = chain;
            adjustSize(segment, -1);
            return true;
        }

        PersistentMap<V> build() {
            return new PersistentMap<>(tables, segmentSizes, size);
        }

        private Link<V>[] writableTable(int segment) {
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
            Link<V>[] table = newTable(buckets);
            for (Link<V> chain : tables[segment]) {
                for (Link<V> link = chain; link != null; link = link.next) {
                    int bucket = bucketOf(link.hash, table);
                    Link<V> next = table[bucket];
                    table[bucket] = link.next == next ? link : link.withNext(next);
                }
            }
            tables[segment] = table;
        }
    }
}
