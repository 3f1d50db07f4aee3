package snapsync.client;

/** Says that a dataset could not be loaded. The message gives the cause for each node. */
public final class SnapsyncException extends RuntimeException {
    private static final long serialVersionUID = 1L;

    SnapsyncException(String message) {
        super(message);
    }
}
