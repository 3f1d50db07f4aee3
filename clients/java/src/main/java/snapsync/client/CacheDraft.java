package snapsync.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedOutputStream;
import java.io.Closeable;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.DirectoryStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.nio.file.attribute.FileTime;
import java.time.Duration;
import java.time.Instant;
import java.util.UUID;

/** A temporary file that becomes the cache file in one step, or is removed when it is closed. */
final class CacheDraft implements Closeable {
    private static final int BUFFER_BYTES = 64 * 1024;
    /** A draft that has not been written for this long was left by a process that was killed. */
    private static final Duration ABANDONED_AFTER = Duration.ofHours(1);

    private final Path target;
    private final Path path;
    private final FeedHeader header;
    private final Instant startedAt = Instant.now();
    private final FileOutputStream file;
    private final OutputStream output;
    private long keyLines;

    CacheDraft(Path target, FeedHeader header) throws IOException {
        this.target = target;
        this.header = header;
        String prefix = "." + target.getFileName() + ".";
        Files.createDirectories(target.getParent());
        removeAbandoned(target.getParent(), prefix + "*.tmp");
        path = target.resolveSibling(prefix + UUID.randomUUID() + ".tmp");
        file = new FileOutputStream(path.toFile());
        output = new BufferedOutputStream(file, BUFFER_BYTES);
        output.write(header.toFullLine().getBytes(UTF_8));
    }

    void add(KeyLine line) throws IOException {
        output.write(line.bytes());
        keyLines++;
    }

    /** Ends the answer, and replaces the cache file with it. The caller closes the result. */
    OpenFile publish() throws IOException {
        if (keyLines != header.records()) {
            throw new IOException("it has " + keyLines + " records instead of " + header.records());
        }
        output.write(("{\"end\":" + keyLines + "}\n").getBytes(UTF_8));
        output.flush();
        file.getFD().sync();
        file.close();
        // A reader adds the time since then to the age in the first line.
        Files.setLastModifiedTime(path, FileTime.from(startedAt));
        OpenFile published = new OpenFile(path);
        try {
            Files.move(path, target, StandardCopyOption.ATOMIC_MOVE);
        } catch (IOException error) {
            published.close();
            throw error;
        }
        return published;
    }

    @Override
    public void close() throws IOException {
        try {
            file.close();
        } finally {
            Files.deleteIfExists(path);
        }
    }

    private static void removeAbandoned(Path folder, String glob) throws IOException {
        long cutoff = Instant.now().minus(ABANDONED_AFTER).toEpochMilli();
        try (DirectoryStream<Path> drafts = Files.newDirectoryStream(folder, glob)) {
            for (Path draft : drafts) {
                // Unlike Files, these calls do not throw if another process is quicker.
                if (draft.toFile().lastModified() < cutoff) {
                    draft.toFile().delete();
                }
            }
        }
    }
}
