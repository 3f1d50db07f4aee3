package snapsync.client;

/** A listener's registration with a dataset. */
public interface Subscription extends AutoCloseable {
    /** Removes the listener. It may still hear of a change that is being announced right now. */
    @Override
    void close();
}
