package snapsync.client;

import java.util.HashMap;
import java.util.Map;

/**
 * One index at one version. It has the records of each value, and also the value of each key,
 * because the function might answer differently if it were asked again for an old record.
 */
record IndexData<T>(
        PersistentMap<Object, PersistentMap<String, T>> groups,
        PersistentMap<String, Object> values) {

    static <T> IndexData<T> empty() {
        return new IndexData<>(PersistentMap.empty(), PersistentMap.empty());
    }

    PersistentMap<String, T> find(Object value) {
        PersistentMap<String, T> group = value == null ? null : groups.get(value);
        return group == null ? PersistentMap.empty() : group;
    }

    /** Edits a copy of an index. It must not be used after {@link #build()}. */
    static final class Builder<T> {
        private final Index<T, ?> index;
        private final IndexData<T> old;
        private final PersistentMap.Builder<String, Object> values;
        private final Map<Object, PersistentMap.Builder<String, T>> changedGroups = new HashMap<>();

        Builder(Index<T, ?> index, IndexData<T> old) {
            this.index = index;
            this.old = old;
            values = old.values.toBuilder();
        }

        /** Takes a key's new record, which is null for a delete. Call it once for each key. */
        void update(String key, T record) {
            Object oldValue = old.values.get(key);
            if (oldValue != null) {
                groupOf(oldValue).remove(key);
                values.remove(key);
            }
            Object value = record == null ? null : index.valueOf(record);
            if (value != null) {
                groupOf(value).put(key, record);
                values.put(key, value);
            }
        }

        IndexData<T> build() {
            PersistentMap.Builder<Object, PersistentMap<String, T>> groups = old.groups.toBuilder();
            changedGroups.forEach((value, builder) -> {
                PersistentMap<String, T> group = builder.build();
                if (group.size() > 0) {
                    groups.put(value, group);
                } else {
                    groups.remove(value);
                }
            });
            return new IndexData<>(groups.build(), values.build());
        }

        private PersistentMap.Builder<String, T> groupOf(Object value) {
            return changedGroups.computeIfAbsent(value, absent -> old.find(absent).toBuilder());
        }
    }
}
