package snapsync.client;

import java.lang.System.Logger.Level;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.Consumer;

/**
 * A local copy of a dataset, which the client keeps current. Any thread may read it, and a read
 * takes no lock and does no I/O. Two reads may see two versions, unless both use one {@link
 * #snapshot()}.
 */
public final class Dataset<T> {
    private final String name;
    private final List<Consumer<Change<T>>> listeners = new CopyOnWriteArrayList<>();
    private volatile Snapshot<T> snapshot;
    private volatile Age age;
    private volatile String error;

    Dataset(String name) {
        this.name = name;
    }

    /** Returns the dataset's name. */
    public String name() {
        return name;
    }

    /** Returns the record with this key, or null if there is none. */
    public T get(String key) {
        return snapshot.get(key);
    }

    /** Does what {@link Snapshot#find} does, on the version that is served. */
    public <V> Map<String, T> find(Index<T, V> index, V value) {
        return snapshot.find(index, value);
    }

    /** Does what {@link Snapshot#table} does, on the version that is served. */
    public <R> Snapshot<R> table(Table<R> table) {
        return snapshot.table(table);
    }

    /** Returns the number of records. */
    public int size() {
        return snapshot.size();
    }

    /** Returns the number of the version that is served. */
    public long version() {
        return snapshot.version();
    }

    /** Returns the version that is served. It costs no more than a read. */
    public Snapshot<T> snapshot() {
        return snapshot;
    }

    /** Returns the time since the source was last seen to have the records that are served. */
    public Duration age() {
        return age.now();
    }

    /** Returns why the copy is not following now: a failure, a stale node or a rejection. */
    public Optional<String> error() {
        return Optional.ofNullable(error);
    }

    /**
     * Calls a listener after each switch to a new version. Listeners run in order on the dataset's
     * thread, so a slow one delays the next version. What a listener throws is only logged.
     */
    public Subscription onChange(Consumer<? super Change<T>> listener) {
        Objects.requireNonNull(listener, "listener");
        // The wrapper tells two registrations of the same listener apart.
        Consumer<Change<T>> registration = listener::accept;
        listeners.add(registration);
        return () -> listeners.remove(registration);
    }

    @Override
    public String toString() {
        Snapshot<T> current = snapshot;
        return name + " (version " + current.version() + ", " + current.size() + " records)";
    }

    void serve(Snapshot<T> next, Age nextAge) {
        age = nextAge;
        error = null;
        snapshot = next;
    }

    void setAge(Age age) {
        this.age = age;
    }

    void setError(String error) {
        this.error = error;
    }

    void announce(Change<T> change) {
        for (Consumer<Change<T>> listener : listeners) {
            try {
                listener.accept(change);
            } catch (Throwable thrown) {
                Log.LOGGER.log(Level.WARNING, name + ": a listener failed", thrown);
            }
        }
    }
}
