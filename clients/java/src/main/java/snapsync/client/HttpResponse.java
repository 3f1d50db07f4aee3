package snapsync.client;

import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import java.util.Map;
import java.util.TreeMap;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.zip.GZIPInputStream;

/** An HTTP/1.1 response, whose body is still to be read from the connection. */
final class HttpResponse {
    private static final Pattern STATUS_LINE = Pattern.compile("HTTP/1\\.([01]) (\\d{3})( .*)?");
    private static final int MAX_LINE_BYTES = 64 * 1024;
    private static final int MAX_HEADERS = 256;
    private static final int GZIP_BUFFER_BYTES = 16 * 1024;

    private final int status;
    private final Map<String, String> headers;
    private final boolean keepAlive;
    private final Body body;

    private HttpResponse(Matcher statusLine, InputStream input) throws IOException {
        status = Integer.parseInt(statusLine.group(2));
        headers = readHeaders(input);

        String length = header("Content-Length");
        boolean isHttp11 = statusLine.group(1).equals("1");
        keepAlive = isHttp11 && !"close".equalsIgnoreCase(header("Connection"));
        if (status == 204 || status == 304) {
            body = new Body(input, false, 0);
        } else if ("chunked".equalsIgnoreCase(header("Transfer-Encoding"))) {
            body = new Body(input, true, 0);
        } else {
            body = new Body(input, false, length == null ? Long.MAX_VALUE : parseSize(length, 10));
        }
    }

    /** Reads a response up to the start of its body. */
    static HttpResponse read(InputStream input) throws IOException {
        while (true) {
            Matcher statusLine = STATUS_LINE.matcher(readLine(input));
            if (!statusLine.matches()) {
                throw new IOException("the answer is not HTTP");
            }
            HttpResponse response = new HttpResponse(statusLine, input);
            // A 1xx response only comes before the real one.
            if (response.status >= 200) {
                return response;
            }
        }
    }

    int status() {
        return status;
    }

    /** Returns a header's value, or null. */
    String header(String name) {
        return headers.get(name);
    }

    /** Returns the uncompressed body. Closing it leaves the connection open. */
    InputStream openBody() throws IOException {
        boolean isCompressed = "gzip".equalsIgnoreCase(header("Content-Encoding"));
        return isCompressed ? new GZIPInputStream(body, GZIP_BUFFER_BYTES) : body;
    }

    boolean leftConnectionReusable() {
        return keepAlive && body.isFinished();
    }

    private static Map<String, String> readHeaders(InputStream input) throws IOException {
        Map<String, String> headers = new TreeMap<>(String.CASE_INSENSITIVE_ORDER);
        for (int count = 0; count <= MAX_HEADERS; count++) {
            String line = readLine(input);
            if (line.isEmpty()) {
                return headers;
            }
            String[] nameAndValue = line.split(":", 2);
            if (nameAndValue.length < 2) {
                throw new IOException("an HTTP header is malformed");
            }
            headers.put(nameAndValue[0], nameAndValue[1].strip());
        }
        throw new IOException("the answer has too many HTTP headers");
    }

    private static String readLine(InputStream input) throws IOException {
        StringBuilder line = new StringBuilder();
        for (int next = input.read(); next != '\n'; next = input.read()) {
            if (next < 0) {
                throw new EOFException("the connection was closed");
            }
            if (line.length() == MAX_LINE_BYTES) {
                throw new IOException("an HTTP header is too long");
            }
            line.append((char) next);
        }
        return line.toString().stripTrailing();
    }

    private static long parseSize(String text, int radix) throws IOException {
        long size;
        try {
            size = Long.parseLong(text.strip(), radix);
        } catch (NumberFormatException notNumber) {
            size = -1;
        }
        if (size < 0) {
            throw new IOException("the size of an HTTP body is malformed");
        }
        return size;
    }

    /**
     * The bytes of one body. If the connection closes early, the stream just ends or fails: the
     * change feed has its own way to tell a cut answer.
     */
    private static final class Body extends InputStream {
        private final InputStream input;
        private boolean hasMoreChunks;
        private boolean isFirstChunk = true;
        /** The bytes that are left of the current chunk, or of a body without chunks. */
        private long remaining;

        Body(InputStream input, boolean chunked, long length) {
            this.input = input;
            hasMoreChunks = chunked;
            remaining = length;
        }

        boolean isFinished() {
            return remaining == 0 && !hasMoreChunks;
        }

        @Override
        public int read() throws IOException {
            byte[] one = new byte[1];
            return read(one, 0, 1) < 0 ? -1 : Byte.toUnsignedInt(one[0]);
        }

        @Override
        public int read(byte[] target, int offset, int length) throws IOException {
            if (remaining == 0 && hasMoreChunks) {
                startChunk();
            }
            if (remaining == 0) {
                return -1;
            }
            int count = input.read(target, offset, (int) Math.min(length, remaining));
            remaining -= Math.max(count, 0);
            return count;
        }

        /** GZIPInputStream stops after a gzip member unless this says that more may follow. */
        @Override
        public int available() {
            return isFinished() ? 0 : 1;
        }

        private void startChunk() throws IOException {
            if (!isFirstChunk && !readLine(input).isEmpty()) {
                throw new IOException("an HTTP chunk is longer than its size");
            }
            isFirstChunk = false;
            String sizeWithoutExtensions = readLine(input).split(";", 2)[0];
            remaining = parseSize(sizeWithoutExtensions, 16);
            if (remaining == 0) {
                // The last chunk is followed by trailers, which look like headers.
                readHeaders(input);
                hasMoreChunks = false;
            }
        }
    }
}
