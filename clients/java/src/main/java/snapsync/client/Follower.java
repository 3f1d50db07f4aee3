package snapsync.client;

import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.io.InputStream;
import java.lang.System.Logger.Level;
import java.net.SocketTimeoutException;
import java.net.UnknownHostException;
import java.time.Duration;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;

/** The thread that keeps one dataset current. It chooses the node, and handles its answers. */
final class Follower<T> {
    private static final long FIRST_BACKOFF_MILLIS = 100;
    private static final long MAX_BACKOFF_MILLIS = 5000;
    /** The least time between two requests that wait, if the first one brings nothing. */
    private static final long MIN_POLL_INTERVAL_MILLIS = 100;
    private static final long END_TIMEOUT_MILLIS = 10_000;
    private static final int MAX_ERROR_BYTES = 64 * 1024;
    /** The statuses that asking again is unlikely to change. */
    private static final Set<Integer> REFUSALS = Set.of(400, 401, 403, 404);

    private final Settings settings;
    private final Dataset<T> dataset;
    private final Replica<T> replica;
    private final FeedClient feed;
    private final Startup startup;
    private final Thread thread;
    private final CountDownLatch stopSignal = new CountDownLatch(1);

    /** The failures since a node last gave a good answer. */
    private long failures;

    /** Says that a node has answered with one of the {@link #REFUSALS}. */
    private static final class RefusedException extends IOException {
        private static final long serialVersionUID = 1L;

        RefusedException(String message) {
            super(message);
        }
    }

    Follower(Settings settings, String name, DatasetOptions<T> options) {
        this.settings = settings;
        dataset = new Dataset<>(name);
        Cache cache = settings.cacheDir() == null
                ? Cache.NONE
                : new CacheFile(settings.cacheDir(), name);
        replica = new Replica<>(dataset, options, cache);
        feed = new FeedClient(settings, name);
        startup = new Startup(name, settings.nodes());
        thread = new Thread(this::run, "snapsync-" + name);
        thread.setDaemon(true);
    }

    void start() {
        thread.start();
    }

    Dataset<T> awaitFirstVersion(Duration timeout) {
        startup.await(timeout);
        return dataset;
    }

    /** Makes the thread end soon. It interrupts a listener, decoder or validator that blocks. */
    synchronized void stop() {
        if (isStopped()) {
            return;
        }
        stopSignal.countDown();
        startup.onStopped();
        feed.abort();
        replica.abort();
        if (!isCurrentThread()) {
            thread.interrupt();
        }
    }

    void awaitEnd() {
        try {
            thread.join(END_TIMEOUT_MILLIS);
        } catch (InterruptedException interrupted) {
            Thread.currentThread().interrupt();
            return;
        }
        if (thread.isAlive()) {
            log(Level.WARNING, "the thread is still busy, and will end later");
        }
    }

    boolean isCurrentThread() {
        return thread == Thread.currentThread();
    }

    private boolean isStopped() {
        return stopSignal.getCount() == 0;
    }

    private void run() {
        try (replica) {
            if (replica.loadCache()) {
                startup.onCacheLoaded();
            }
            List<Node> nodes = settings.nodes();
            int index = ThreadLocalRandom.current().nextInt(nodes.size());
            while (!isStopped()) {
                followUntilFailure(nodes.get(index));
                backOff();
                index = (index + 1) % nodes.size();
            }
            feed.leave();
        } finally {
            dataset.setError("the client is closed");
        }
    }

    private void followUntilFailure(Node node) {
        try {
            // The first request does not wait, so that a stale node says so at once.
            Duration wait = Duration.ZERO;
            while (!isStopped() && poll(node, wait)) {
                wait = settings.pollWait();
            }
        } catch (IOException | RuntimeException | Error failure) {
            // Even after an OutOfMemoryError, trying again is better than data that never changes.
            if (!isStopped()) {
                reportFailure(node, describe(failure), failure instanceof RefusedException);
            }
        } finally {
            feed.disconnect();
        }
    }

    /** Makes one request and handles the answer. Returns false if the node is stale. */
    private boolean poll(Node node, Duration wait) throws IOException {
        long askedAt = System.nanoTime();
        HttpResponse response = feed.changes(node, replica.since(), replica.rejection(), wait);
        switch (response.status()) {
            case 200 -> {
                try (InputStream body = response.openBody()) {
                    replica.apply(new FeedReader(body));
                }
            }
            case 204 -> replica.confirm(response.header("Snapsync-Cursor"), ageOf(response));
            default -> handleError(response);
        }

        Rejection rejection = replica.rejection();
        if (rejection != null) {
            startup.onRejection(node, rejection);
        }
        String staleness = response.header("Snapsync-Stale");
        if (staleness == null) {
            reportSuccess(node);
        } else {
            reportFailure(node, "the node is stale: " + staleness, false);
        }
        // A stale node's 204 does not show that a cached version is the newest.
        boolean isConclusive = staleness == null || response.status() != 204;
        if (isConclusive && replica.since() != null) {
            startup.onLoaded();
        }
        if (staleness == null && response.status() == 204 && !wait.isZero()) {
            // A node or a proxy that does not wait must not make us spin.
            long elapsedMillis = TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - askedAt);
            pause(MIN_POLL_INTERVAL_MILLIS - elapsedMillis);
        }
        return staleness == null;
    }

    private void handleError(HttpResponse response) throws IOException {
        JsonNode error;
        try (InputStream body = response.openBody()) {
            error = Json.parseOrMissing(body.readNBytes(MAX_ERROR_BYTES)).path("error");
        }
        int status = response.status();
        String code = error.path("code").asText();
        if (status == 404 && code.equals("deleted") && replica.hasVersion()) {
            long version = Long.parseLong(requiredHeader(response, "Snapsync-Version"));
            String cursor = requiredHeader(response, "Snapsync-Cursor");
            replica.applyDelete(new FeedHeader(version, 0, true, cursor, ageOf(response)));
            return;
        }
        if (code.equals("bad_request") && replica.since() != null) {
            // The cursor may come from a damaged cache file.
            replica.requestFullAnswer();
            return;
        }
        String details = code.isEmpty() ? "" : " " + code + ": " + error.path("message").asText();
        String message = "HTTP " + status + details;
        throw REFUSALS.contains(status) ? new RefusedException(message) : new IOException(message);
    }

    private static Age ageOf(HttpResponse response) throws IOException {
        return Age.ofSeconds(Double.parseDouble(requiredHeader(response, "Snapsync-Age")));
    }

    private static String requiredHeader(HttpResponse response, String name) throws IOException {
        String value = response.header(name);
        if (value == null) {
            throw new IOException("the answer lacks the header " + name);
        }
        return value;
    }

    private void reportSuccess(Node node) {
        if (failures > 0) {
            log(Level.INFO, "following " + node);
            failures = 0;
        }
        dataset.setError(replica.rejection() == null ? null : replica.rejection().toString());
    }

    private void reportFailure(Node node, String description, boolean isRefusal) {
        String cause = settings.redact(description);
        String message = node + ": " + cause;
        Rejection rejection = replica.rejection();
        dataset.setError(rejection == null ? message : message + "; " + rejection);
        // An outage is logged once for each node, and not at every attempt.
        log(failures < settings.nodes().size() ? Level.WARNING : Level.DEBUG, message);
        failures++;
        startup.onFailure(node, cause, isRefusal);
    }

    private static String describe(Throwable failure) {
        if (failure instanceof SocketTimeoutException) {
            return "the connection was silent for too long";
        }
        if (failure instanceof UnknownHostException) {
            return "cannot resolve the host name: " + failure.getMessage();
        }
        return failure instanceof IOException ? Log.describe(failure) : failure.toString();
    }

    /** Waits a random time, whose limit doubles each time that all nodes have failed. */
    private void backOff() {
        long rounds = (failures - 1) / settings.nodes().size();
        double limit = Math.min(MAX_BACKOFF_MILLIS, FIRST_BACKOFF_MILLIS * Math.pow(2, rounds));
        pause(Math.round(ThreadLocalRandom.current().nextDouble(limit / 2, limit)));
    }

    private void pause(long millis) {
        try {
            stopSignal.await(millis, TimeUnit.MILLISECONDS);
        } catch (InterruptedException ignored) {
            // Only the stop signal ends this thread, since a listener may interrupt it too.
        }
    }

    private void log(Level level, String message) {
        Log.LOGGER.log(level, dataset.name() + ": " + message);
    }
}
