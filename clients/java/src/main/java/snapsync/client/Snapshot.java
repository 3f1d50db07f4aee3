package snapsync.client;

import java.util.AbstractMap;
import java.util.AbstractSet;
import java.util.Iterator;
import java.util.Map;
import java.util.Set;

/**
 * One version of a dataset, as a read-only map in no particular order. It never changes, however
 * long it is held. It equals any map with the same entries, whatever the version.
 */
public final class Snapshot<T> extends AbstractMap<String, T> {
    private final PersistentMap<T> records;
    private final long version;
    private final boolean deleted;

    Snapshot(PersistentMap<T> records, long version, boolean deleted) {
        this.records = records;
        this.version = version;
        this.deleted = deleted;
    }

    /** Returns the number of this version. */
    public long version() {
        return version;
    }

    /** Returns whether this version is a delete of the whole dataset. If so, it is empty. */
    public boolean isDeleted() {
        return deleted;
    }

    @Override
    public T get(Object key) {
        return key instanceof String ? records.get((String) key) : null;
    }

    @Override
    public boolean containsKey(Object key) {
        return get(key) != null;
    }

    @Override
    public int size() {
        return records.size();
    }

    @Override
    public Set<Map.Entry<String, T>> entrySet() {
        return new AbstractSet<>() {
            @Override
            public Iterator<Map.Entry<String, T>> iterator() {
                return records.iterator();
            }

            @Override
            public boolean contains(Object other) {
                if (other instanceof Map.Entry<?, ?> entry) {
                    T value = get(entry.getKey());
                    return value != null && value.equals(entry.getValue());
                }
                return false;
            }

            @Override
            public int size() {
                return records.size();
            }
        };
    }

    PersistentMap<T> records() {
        return records;
    }
}
