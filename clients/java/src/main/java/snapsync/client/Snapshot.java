package snapsync.client;

import java.util.Map;

/**
 * One version of a dataset, as a read-only map in no particular order. It never changes, however
 * long it is held. It equals any map with the same entries, whatever the version.
 */
public final class Snapshot<T> extends MapView<String, T> {
    private final PersistentMap<String, T> records;
    private final Map<Index<T, ?>, IndexData<T>> indexes;
    private final Map<Table<?>, Snapshot<?>> tables;
    private final long version;
    private final boolean deleted;

    Snapshot(PersistentMap<String, T> records, Map<Index<T, ?>, IndexData<T>> indexes,
            Map<Table<?>, Snapshot<?>> tables, long version, boolean deleted) {
        super(records);
        this.records = records;
        this.indexes = indexes;
        this.tables = tables;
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

    /**
     * Returns the records that have this value in an index, as a read-only map. It may be empty.
     *
     * @throws IllegalArgumentException if the dataset was not opened with the index
     */
    public <V> Map<String, T> find(Index<T, V> index, V value) {
        return new MapView<>(indexData(index).find(value));
    }

    /**
     * Returns one table of this version, by its keys without the table's name.
     *
     * @throws IllegalArgumentException if the dataset was not opened with the table
     */
    @SuppressWarnings("unchecked")
    public <R> Snapshot<R> table(Table<R> table) {
        Snapshot<R> view = (Snapshot<R>) tables.get(table);
        if (view == null) {
            throw new IllegalArgumentException("the dataset was not opened with the " + table);
        }
        return view;
    }

    PersistentMap<String, T> records() {
        return records;
    }

    IndexData<T> indexData(Index<T, ?> index) {
        IndexData<T> data = indexes.get(index);
        if (data == null) {
            throw new IllegalArgumentException("the dataset was not opened with the " + index);
        }
        return data;
    }
}
