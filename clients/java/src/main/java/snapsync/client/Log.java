package snapsync.client;

/** The library's logger, and the wording of exceptions in its messages. */
final class Log {
    static final System.Logger LOGGER = System.getLogger("snapsync.client");

    private Log() {
    }

    static String describe(Throwable thrown) {
        return thrown.getMessage() == null ? thrown.toString() : thrown.getMessage();
    }
}
