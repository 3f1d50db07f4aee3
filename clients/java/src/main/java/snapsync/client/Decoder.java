package snapsync.client;

/** Turns a record into the caller's own type. It runs on the dataset's thread. */
@FunctionalInterface
public interface Decoder<T> {
    /**
     * Decodes a record's exact JSON text. Threads and versions share the result, so it should be
     * immutable. It must not be null.
     *
     * @throws Exception to reject the version that has this record
     */
    T decode(String json) throws Exception;
}
