package snapsync.client;

import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import javax.net.ssl.SSLContext;

/** A client's checked options. Those that are not set and have no default are null. */
record Settings(
        List<Node> nodes,
        String name,
        String token,
        Path cacheDir,
        Duration pollWait,
        SSLContext sslContext) {

    /** Hides the token in a text that came from a server, which may have echoed the request. */
    String redact(String text) {
        return token == null ? text : text.replace(token, "***");
    }

    @Override
    public String toString() {
        return "Settings for " + nodes;
    }
}
