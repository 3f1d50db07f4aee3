package snapsync.client;

import java.util.Set;

/** A dataset's switch from one version to a later one. It may skip versions. */
public final class Change<T> {
    private final Snapshot<T> before;
    private final Snapshot<T> after;
    private final Set<String> keys;

    Change(Snapshot<T> before, Snapshot<T> after, Set<String> keys) {
        this.before = before;
        this.after = after;
        this.keys = keys;
    }

    /** Returns the version that was served until now. */
    public Snapshot<T> before() {
        return before;
    }

    /** Returns the version that is served now. */
    public Snapshot<T> after() {
        return after;
    }

    /** Returns the keys of the records that were added, changed or removed. There may be none. */
    public Set<String> keys() {
        return keys;
    }

    @Override
    public String toString() {
        return "version " + before.version() + " to " + after.version()
                + " (changed keys: " + keys.size() + ")";
    }
}
