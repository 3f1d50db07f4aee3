package snapsync.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.file.Path;
import java.time.Duration;
import java.util.HashSet;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.regex.Pattern;
import javax.net.ssl.SSLContext;

/**
 * Keeps local copies of datasets, and follows their changes. It is safe for use by many threads.
 *
 * <pre>{@code
 * try (var client = SnapsyncClient.builder("http://a:8080", "http://b:8080").build()) {
 *     Dataset<Plan> plans = client.dataset("plans", Plan.class);
 *     Plan team = plans.get("team");
 * }
 * }</pre>
 */
public final class SnapsyncClient implements AutoCloseable {
    private static final Pattern DATASET_NAME =
            Pattern.compile("[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}");

    private final Settings settings;
    private final Set<Follower<?>> followers = new HashSet<>();
    private boolean closed;

    private SnapsyncClient(Settings settings) {
        this.settings = settings;
    }

    /** Starts to configure a client for the nodes with these URLs. */
    public static Builder builder(String... nodeUrls) {
        return builder(List.of(nodeUrls));
    }

    /** Starts to configure a client for the nodes with these URLs. */
    public static Builder builder(List<String> nodeUrls) {
        return new Builder(nodeUrls);
    }

    /**
     * Loads a dataset, and has Jackson decode its records as the given type.
     *
     * @see #dataset(String, DatasetOptions)
     */
    public <T> Dataset<T> dataset(String name, Class<T> type) {
        return dataset(name, DatasetOptions.decodeAs(type));
    }

    /**
     * Loads a dataset, and keeps it current until the client is closed. Each call makes a copy of
     * its own, so call it once and keep the result.
     *
     * @throws SnapsyncException if every node refuses, or no version is loaded within the timeout
     * @throws IllegalStateException if the client is closed
     */
    public <T> Dataset<T> dataset(String name, DatasetOptions<T> options) {
        if (!DATASET_NAME.matcher(name).matches()) {
            throw new IllegalArgumentException("the dataset name \"" + name + "\" must have 1 to"
                    + " 128 letters, digits, '_', '-' or '.', and must not start with '.'");
        }
        Follower<T> follower = startFollower(name, options);
        try {
            return follower.awaitFirstVersion(options.timeout());
        } catch (SnapsyncException error) {
            follower.stop();
            follower.awaitEnd();
            synchronized (followers) {
                followers.remove(follower);
            }
            throw error;
        }
    }

    private <T> Follower<T> startFollower(String name, DatasetOptions<T> options) {
        synchronized (followers) {
            if (closed) {
                throw new IllegalStateException("the client is closed");
            }
            Follower<T> follower = new Follower<>(settings, name, options);
            followers.add(follower);
            follower.start();
            return follower;
        }
    }

    /**
     * Stops following, and waits for the client's threads to end. Datasets keep serving their last
     * version. It may be called twice. A listener may call it too, and then it does not wait.
     */
    @Override
    public void close() {
        List<Follower<?>> running;
        synchronized (followers) {
            closed = true;
            running = List.copyOf(followers);
        }
        running.forEach(Follower::stop);
        if (running.stream().noneMatch(Follower::isCurrentThread)) {
            running.forEach(Follower::awaitEnd);
        }
    }

    /** The options of a client. Each method throws IllegalArgumentException for a bad value. */
    public static final class Builder {
        private static final int MAX_NAME_BYTES = 128;
        private static final Duration MIN_WAIT = Duration.ofMillis(1);
        private static final Duration MAX_WAIT = Duration.ofSeconds(60);

        private final List<Node> nodes;
        private String name;
        private String token;
        private Path ca;
        private Path cacheDir;
        private Duration pollWait = Duration.ofSeconds(25);
        private SSLContext sslContext;

        private Builder(List<String> nodeUrls) {
            require(!nodeUrls.isEmpty(), "give the URL of at least one node");
            nodes = nodeUrls.stream().map(Node::parse).distinct().toList();
        }

        /**
         * Sets the name that {@code status} shows. {@code publish --wait} waits only for clients
         * that have one. The default is null, for no name.
         */
        public Builder name(String name) {
            if (name != null) {
                int bytes = name.getBytes(UTF_8).length;
                require(bytes > 0 && bytes <= MAX_NAME_BYTES, "the name must have 1 to 128 bytes");
                require(name.chars().noneMatch(Character::isISOControl),
                        "the name must have no control characters");
            }
            this.name = name;
            return this;
        }

        /** Sets the bearer token that the nodes require. The default is null, for no token. */
        public Builder token(String token) {
            require(token == null || token.matches("[ -~]+"),
                    "the token must be printable ASCII, and not empty");
            this.token = token;
            return this;
        }

        /**
         * Sets a folder for copies of the datasets, so that the client can start while all nodes
         * are down. The default is null, for no cache.
         */
        public Builder cacheDir(Path cacheDir) {
            this.cacheDir = cacheDir;
            return this;
        }

        /**
         * Sets how long a node holds a request while nothing changes. The default is 25 seconds.
         * Lower it if a proxy cuts idle requests sooner, or to notice a dead link sooner.
         */
        public Builder pollWait(Duration pollWait) {
            require(pollWait.compareTo(MIN_WAIT) >= 0 && pollWait.compareTo(MAX_WAIT) <= 0,
                    "the wait must be from 1 ms to 60 s");
            this.pollWait = pollWait;
            return this;
        }

        /**
         * Sets a PEM file with the only certificates to trust for https nodes. The default is null,
         * for the JVM's. It cannot be combined with {@link #sslContext}.
         */
        public Builder ca(Path ca) {
            this.ca = ca;
            return this;
        }

        /** Sets the certificates and keys for https nodes. The default is the JVM's. */
        public Builder sslContext(SSLContext sslContext) {
            this.sslContext = Objects.requireNonNull(sslContext, "sslContext");
            return this;
        }

        /**
         * Reads the CA file and returns a client, which connects when it is asked for a dataset.
         *
         * @throws IllegalArgumentException if the CA file cannot be read or has no certificate, or
         *     if both {@link #ca} and {@link #sslContext} are set
         */
        public SnapsyncClient build() {
            require(ca == null || sslContext == null, "set either ca or sslContext, not both");
            SSLContext context = ca == null ? sslContext : CaFile.load(ca);
            return new SnapsyncClient(
                    new Settings(nodes, name, token, cacheDir, pollWait, context));
        }

        private static void require(boolean condition, String message) {
            if (!condition) {
                throw new IllegalArgumentException(message);
            }
        }
    }
}
