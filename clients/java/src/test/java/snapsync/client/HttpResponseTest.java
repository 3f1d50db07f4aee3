package snapsync.client;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.util.List;
import java.util.zip.GZIPOutputStream;
import org.junit.jupiter.api.Test;

class HttpResponseTest {
    private static final String OK = "HTTP/1.1 200 OK\r\n";
    private static final String CHUNKED = "transfer-encoding: chunked\r\n\r\n";

    @Test
    void eachResponseOnAConnectionEndsWhereTheNextBegins() throws IOException {
        InputStream connection = stream("HTTP/1.1 103 Early Hints\r\n\r\n"
                + OK + CHUNKED + "2;name=value\r\nab\r\n1\r\nc\r\n0\r\nTrailer: x\r\n\r\n"
                + "HTTP/1.1 204 No Content\r\n\r\n"
                + OK + "Content-Length: 2\r\n\r\nde");

        for (String expected : List.of("abc", "", "de")) {
            HttpResponse response = HttpResponse.read(connection);
            assertEquals(expected, body(response));
            assertTrue(response.leftConnectionReusable());
        }
    }

    @Test
    void aConnectionIsNotReusedIfTheServerClosesItOrTheBodyIsCut() throws IOException {
        List<String> responses = List.of(
                OK + "\r\nab",
                OK + "Connection: close\r\nContent-Length: 2\r\n\r\nab",
                OK + "Content-Length: 3\r\n\r\nab",
                "HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nab");
        for (String text : responses) {
            HttpResponse response = HttpResponse.read(stream(text));
            assertEquals("ab", body(response));
            assertFalse(response.leftConnectionReusable(), text);
        }
    }

    @Test
    void allMembersOfAGzipBodyAreRead() throws IOException {
        String text = OK + "Content-Encoding: gzip\r\n" + CHUNKED
                + gzipChunk("first ") + gzipChunk("second") + "0\r\n\r\n";
        HttpResponse response = HttpResponse.read(stream(text));

        assertEquals("first second", body(response));
        assertTrue(response.leftConnectionReusable());
    }

    @Test
    void aMalformedResponseIsRefused() {
        List<String> responses = List.of(
                "",
                "-ERR unknown command\r\n",
                OK + "no colon\r\n\r\n",
                OK + "Content-Length: -1\r\n\r\n",
                OK + "Name: " + "x".repeat(100_000) + "\r\n\r\n",
                OK + "Name: x\r\n".repeat(1000) + "\r\n",
                OK + CHUNKED + "xyz\r\n",
                OK + CHUNKED + "1\r\nab\r\n0\r\n\r\n");
        for (String text : responses) {
            assertThrows(IOException.class, () -> body(HttpResponse.read(stream(text))), text);
        }
    }

    private static String gzipChunk(String text) throws IOException {
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        try (OutputStream gzip = new GZIPOutputStream(bytes)) {
            gzip.write(text.getBytes(ISO_8859_1));
        }
        return Integer.toHexString(bytes.size()) + "\r\n" + bytes.toString(ISO_8859_1) + "\r\n";
    }

    private static InputStream stream(String text) {
        return new ByteArrayInputStream(text.getBytes(ISO_8859_1));
    }

    private static String body(HttpResponse response) throws IOException {
        return new String(response.openBody().readAllBytes(), ISO_8859_1);
    }
}
