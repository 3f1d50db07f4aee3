package snapsync.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.lang.System.Logger.Level;
import java.net.URLEncoder;
import java.time.Duration;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.StringJoiner;
import java.util.UUID;

/** Makes the requests of the change feed, for one copy of a dataset. */
final class FeedClient {
    /** A connection is dead if it is silent for this much longer than the node may wait. */
    private static final Duration SILENCE_MARGIN = Duration.ofSeconds(5);
    private static final Duration LEAVE_TIMEOUT = Duration.ofSeconds(1);

    private final Settings settings;
    private final String datasetPath;
    private final String instance = UUID.randomUUID().toString().replace("-", "");
    private final HttpConnection connection;
    /** The nodes that know of this client, with the most recent one first. */
    private final Deque<Node> visited = new ArrayDeque<>();

    FeedClient(Settings settings, String dataset) {
        this.settings = settings;
        datasetPath = "/v1/datasets/" + dataset;
        connection = new HttpConnection(settings);
    }

    /** Asks for changes. The cursor {@code since} and the rejection may be null. */
    HttpResponse changes(Node node, String since, Rejection rejection, Duration wait)
            throws IOException {
        StringJoiner query = identity();
        query.add(parameter("wait", wait.toMillis() + "ms"));
        if (since != null) {
            query.add(parameter("since", since));
        }
        if (rejection != null) {
            query.add(parameter("rejected", rejection.cursor()));
            query.add(parameter("reason", rejection.shortReason()));
        }
        String path = datasetPath + "/changes?" + query;
        HttpResponse response = connection.send(node, "GET", path, wait.plus(SILENCE_MARGIN));
        visited.remove(node);
        visited.addFirst(node);
        return response;
    }

    void disconnect() {
        connection.disconnect();
    }

    /** Makes the request for changes fail at once, and all later ones. Any thread may call it. */
    void abort() {
        connection.close();
    }

    /** Tries briefly to tell the nodes that nothing should wait for this client any more. */
    void leave() {
        if (settings.name() == null) {
            return;
        }
        long deadline = System.nanoTime() + LEAVE_TIMEOUT.toNanos();
        for (Node node : visited) {
            Duration remaining = Duration.ofNanos(deadline - System.nanoTime());
            if (remaining.isNegative()) {
                return;
            }
            // The timeout applies once to connecting, and once to the answer.
            Duration timeout = remaining.dividedBy(2);
            try (HttpConnection last = new HttpConnection(settings)) {
                last.send(node, "DELETE", datasetPath + "/clients?" + identity(), timeout);
            } catch (IOException error) {
                Log.LOGGER.log(Level.DEBUG, "cannot tell " + node + " that we leave", error);
            }
        }
    }

    private StringJoiner identity() {
        StringJoiner query = new StringJoiner("&");
        if (settings.name() != null) {
            query.add(parameter("client", settings.name()));
            query.add(parameter("instance", instance));
        }
        return query;
    }

    private static String parameter(String name, String value) {
        return name + "=" + URLEncoder.encode(value, UTF_8).replace("+", "%20");
    }
}
