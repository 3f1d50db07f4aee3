package snapsync.client;

/** Checks each new version before it is served. It runs on the dataset's thread. */
@FunctionalInterface
public interface Validator<T> {
    /**
     * Returns normally if the version may be served.
     *
     * @throws Exception to reject the version; {@code status} shows the message
     */
    void validate(Snapshot<T> snapshot) throws Exception;
}
