package snapsync.client;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import com.sun.net.httpserver.HttpsConfigurator;
import com.sun.net.httpserver.HttpsServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.file.Path;
import java.security.KeyStore;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/** Tests what the conformance suite cannot reach through its driver, against a scripted node. */
@Timeout(120)
class SnapsyncClientTest {
    private static final InetSocketAddress ANY_PORT = new InetSocketAddress("127.0.0.1", 0);
    private static final DatasetOptions<String> AS_TEXT = DatasetOptions.decodeWith(json -> json);

    /** The versions that the node is still to send. */
    private final BlockingQueue<Integer> versions = new LinkedBlockingQueue<>(List.of(1));
    private HttpServer server;

    @AfterEach
    void stopNode() {
        if (server != null) {
            server.stop(0);
        }
    }

    @Test
    void aListenerMayCloseTheClientAndARemovedOneHearsNothing() throws Exception {
        SnapsyncClient client = SnapsyncClient.builder(startNode()).build();
        Dataset<String> dataset = client.dataset("items", AS_TEXT);
        List<Change<String>> heardAfterRemoval = new ArrayList<>();
        dataset.onChange(heardAfterRemoval::add).close();
        CompletableFuture<Thread> closer = new CompletableFuture<>();
        dataset.onChange(change -> {
            client.close();
            closer.complete(Thread.currentThread());
        });

        versions.add(2);
        closer.get().join();

        assertEquals(List.of(), heardAfterRemoval);
        assertEquals("{\"n\":2}", dataset.get("a"));
        assertThrows(IllegalStateException.class, () -> client.dataset("items", AS_TEXT));
    }

    @Test
    void closeEndsAListenerThatBlocks() throws Exception {
        SnapsyncClient client = SnapsyncClient.builder(startNode()).build();
        CompletableFuture<Thread> blocked = new CompletableFuture<>();
        client.dataset("items", AS_TEXT).onChange(change -> {
            blocked.complete(Thread.currentThread());
            assertThrows(InterruptedException.class, () -> new CountDownLatch(1).await());
        });
        versions.add(2);
        Thread follower = blocked.get();

        client.close();

        assertFalse(follower.isAlive());
    }

    @Test
    void httpsNeedsACertificateForTheHostInTheUrl(@TempDir Path folder) throws Exception {
        SSLContext context = selfSignedFor("127.0.0.1", folder);
        HttpsServer secureServer = HttpsServer.create(ANY_PORT, 0);
        secureServer.setHttpsConfigurator(new HttpsConfigurator(context));
        int port = start(secureServer);

        String rightUrl = "https://127.0.0.1:" + port;
        try (var client = SnapsyncClient.builder(rightUrl).sslContext(context).build()) {
            assertEquals(1, client.dataset("items", AS_TEXT).version());
        }
        String wrongUrl = "https://localhost:" + port;
        try (var client = SnapsyncClient.builder(wrongUrl).sslContext(context).build()) {
            DatasetOptions<String> options = AS_TEXT.withTimeout(Duration.ofSeconds(3));
            Exception error =
                    assertThrows(SnapsyncException.class, () -> client.dataset("items", options));
            assertTrue(error.getMessage().contains("matching localhost"), error.getMessage());
        }
    }

    @Test
    void aCaFileCannotBeCombinedWithAnSslContext() throws Exception {
        SnapsyncClient.Builder builder = SnapsyncClient.builder("https://127.0.0.1")
                .ca(Path.of("ca.pem"))
                .sslContext(SSLContext.getDefault());
        Exception error = assertThrows(IllegalArgumentException.class, builder::build);
        assertEquals("set either ca or sslContext, not both", error.getMessage());
    }

    @Test
    void aUrlMayHaveAnUnderscoreAnIpv6AddressOrAPathButNoPassword() {
        assertEquals(new Node(true, "a_1", 443, "a_1", "/b"), Node.parse("https://a_1/b/"));
        assertEquals(new Node(false, "::1", 81, "[::1]:81", ""), Node.parse("http://[::1]:81"));
        for (String url : List.of("a:8080", "ftp://a", "http://a:99999", "http://u:secret@a")) {
            Exception error = assertThrows(IllegalArgumentException.class, () -> Node.parse(url));
            assertFalse(error.getMessage().contains("secret"));
        }
    }

    private String startNode() throws IOException {
        return "http://127.0.0.1:" + start(HttpServer.create(ANY_PORT, 0));
    }

    private int start(HttpServer created) {
        server = created;
        server.createContext("/v1/datasets/items/changes", this::answer);
        server.start();
        return server.getAddress().getPort();
    }

    private void answer(HttpExchange exchange) throws IOException {
        try (exchange) {
            Integer version = versions.poll(50, TimeUnit.MILLISECONDS);
            if (version == null) {
                exchange.getResponseHeaders().add("Snapsync-Age", "0");
                exchange.sendResponseHeaders(204, -1);
                return;
            }
            String body = """
                    {"version":%1$d,"records":1,"full":true,"cursor":"%1$d","age_seconds":0}
                    {"key":"a","value":{"n":%1$d}}
                    {"end":1}
                    """.formatted(version);
            exchange.sendResponseHeaders(200, 0);
            exchange.getResponseBody().write(body.getBytes(UTF_8));
        } catch (InterruptedException interrupted) {
            Thread.currentThread().interrupt();
        }
    }

    /** Returns a context that presents and trusts a new certificate for one IP address. */
    private static SSLContext selfSignedFor(String address, Path folder) throws Exception {
        Path file = folder.resolve("keys.p12");
        String password = "password";
        Process keytool = new ProcessBuilder(
                Path.of(System.getProperty("java.home"), "bin", "keytool").toString(),
                "-genkeypair", "-keyalg", "EC", "-dname", "CN=test", "-ext", "san=ip:" + address,
                "-keystore", file.toString(), "-storepass", password).start();
        assertEquals(0, keytool.waitFor());

        KeyStore store = KeyStore.getInstance(file.toFile(), password.toCharArray());
        KeyManagerFactory keys = KeyManagerFactory.getInstance("PKIX");
        keys.init(store, password.toCharArray());
        TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(store);
        SSLContext context = SSLContext.getInstance("TLS");
        context.init(keys.getKeyManagers(), trust.getTrustManagers(), null);
        return context;
    }
}
