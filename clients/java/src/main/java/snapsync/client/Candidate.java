package snapsync.client;

import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * Records that are not yet served, and the keys in which they differ from the served ones. The
 * first version has no list of keys, and its methods get null for the old snapshot.
 */
record Candidate<T>(PersistentMap<String, T> records, Set<String> keys) {

    /** Returns a snapshot of the records, with the indexes and tables brought up to date. */
    Snapshot<T> toSnapshot(Snapshot<T> old, List<Index<T, ?>> indexes, List<Table<?>> tables,
            long version, boolean deleted) throws RejectedException {
        Map<Index<T, ?>, IndexData<T>> indexData = new HashMap<>();
        for (Index<T, ?> index : indexes) {
            indexData.put(index, buildIndex(index, old));
        }
        Map<Table<?>, Snapshot<?>> views = new HashMap<>();
        for (Table<?> table : tables) {
            views.put(table, buildTable(table, old, version, deleted));
        }
        return new Snapshot<>(records, indexData, views, version, deleted);
    }

    private IndexData<T> buildIndex(Index<T, ?> index, Snapshot<T> old) throws RejectedException {
        IndexData<T> oldData = old == null ? IndexData.empty() : old.indexData(index);
        IndexData.Builder<T> builder = new IndexData.Builder<>(index, oldData);
        for (String key : keysChangedSince(old)) {
            try {
                builder.update(key, records.get(key));
            } catch (Throwable thrown) {
                throw RejectedException.ofRecord(index + ", ", key, thrown);
            }
        }
        return builder.build();
    }

    // The cast is safe, because the table's decoder has made every record with its prefix.
    @SuppressWarnings("unchecked")
    private <R> Snapshot<R> buildTable(Table<R> table, Snapshot<T> old, long version,
            boolean deleted) throws RejectedException {
        Snapshot<R> oldView = old == null ? null : old.table(table);
        PersistentMap<String, R> oldRecords =
                oldView == null ? PersistentMap.empty() : oldView.records();
        PersistentMap.Builder<String, R> builder = oldRecords.toBuilder();
        Set<String> shortKeys = new HashSet<>();
        for (String key : keysChangedSince(old)) {
            if (!key.startsWith(table.prefix())) {
                continue;
            }
            String shortKey = key.substring(table.prefix().length());
            R record = (R) records.get(key);
            if (record == null) {
                builder.remove(shortKey);
            } else {
                builder.put(shortKey, record);
            }
            shortKeys.add(shortKey);
        }
        return new Candidate<>(builder.build(), shortKeys)
                .toSnapshot(oldView, table.indexes(), List.of(), version, deleted);
    }

    private Set<String> keysChangedSince(Snapshot<T> old) {
        return old == null ? new MapView<>(records).keySet() : keys;
    }
}
