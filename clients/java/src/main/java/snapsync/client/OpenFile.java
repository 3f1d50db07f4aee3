package snapsync.client;

import java.io.Closeable;
import java.io.IOException;
import java.io.InputStream;
import java.io.RandomAccessFile;
import java.nio.file.Path;

/**
 * A cache file that stays readable after another process has replaced it. It uses no {@code
 * FileChannel}, because an interrupt would close that.
 */
final class OpenFile implements Closeable {
    private final RandomAccessFile file;

    OpenFile(Path path) throws IOException {
        file = new RandomAccessFile(path.toFile(), "r");
    }

    /** Reads the file from its start. An earlier reader must not be used afterwards. */
    FeedReader read() throws IOException {
        file.seek(0);
        return new FeedReader(new InputStream() {
            @Override
            public int read() throws IOException {
                return file.read();
            }

            @Override
            public int read(byte[] target, int offset, int length) throws IOException {
                return file.read(target, offset, length);
            }
        });
    }

    @Override
    public void close() throws IOException {
        file.close();
    }
}
