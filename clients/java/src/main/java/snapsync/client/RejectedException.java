package snapsync.client;

/** Says that the caller's decoder, index or validator has refused a version. */
final class RejectedException extends Exception {
    private static final long serialVersionUID = 1L;
    private static final int MAX_QUOTED_KEY_LENGTH = 50;

    private RejectedException(String reason, Throwable cause) {
        super(reason, cause);
    }

    static RejectedException of(String prefix, Throwable thrown) {
        // A lack of memory says nothing about the version, so the follower tries it again.
        if (thrown instanceof OutOfMemoryError outOfMemory) {
            throw outOfMemory;
        }
        return new RejectedException(prefix + Log.describe(thrown), thrown);
    }

    static RejectedException ofRecord(String prefix, String key, Throwable thrown) {
        return of(prefix + "record \"" + abbreviate(key) + "\": ", thrown);
    }

    /** Shortens a key, so that the part of a reason that a node keeps has the cause too. */
    private static String abbreviate(String key) {
        if (key.codePointCount(0, key.length()) <= MAX_QUOTED_KEY_LENGTH) {
            return key;
        }
        return key.substring(0, key.offsetByCodePoints(0, MAX_QUOTED_KEY_LENGTH)) + "...";
    }
}
