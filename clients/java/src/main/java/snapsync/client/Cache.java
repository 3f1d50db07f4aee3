package snapsync.client;

import java.io.IOException;
import java.time.Duration;

/** Where a replica saves the versions that it has accepted. A failed write is only logged. */
interface Cache extends AutoCloseable {
    /** The cache of a client without a cache folder. It saves nothing. */
    Cache NONE = new Cache() { };

    /** The full answer that an earlier process has saved. */
    record Saved(FeedReader answer, Duration timeSinceWritten) {
    }

    /** The lines of one answer. Closing it discards them, unless they were committed. */
    interface Update extends AutoCloseable {
        Update NONE = new Update() { };

        default void add(KeyLine line) {
        }

        default void commit() {
        }

        @Override
        default void close() {
        }
    }

    /** Returns the saved version, or null. Later changes are applied on top of it. */
    default Saved open() throws IOException {
        return null;
    }

    default Update begin(FeedHeader header) {
        return Update.NONE;
    }

    /** Removes the saved version. Later changes are applied on top of an empty dataset. */
    default void remove() {
    }

    /** Saves what is not yet saved. */
    @Override
    default void close() {
    }
}
