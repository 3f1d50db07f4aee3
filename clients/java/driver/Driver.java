import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicLong;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import snapsync.client.Dataset;
import snapsync.client.DatasetOptions;
import snapsync.client.Index;
import snapsync.client.Snapshot;
import snapsync.client.SnapsyncClient;
import snapsync.client.Table;

/**
 * Lets the conformance suite and the benchmark drive the client. It reads one JSON command from
 * each line of input, and answers it with one line.
 */
public final class Driver {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final PrintStream OUTPUT = new PrintStream(System.out, true, UTF_8);
    private static final Map<String, Object> OK = Map.of("ok", true);
    private static final Pattern GROUP = Pattern.compile("group ([a-z]+)");
    private static final Index<Object, String> BY_GROUP = Index.of("by_group", Driver::groupOf);

    private final Set<Thread> threadsAtStart = Thread.getAllStackTraces().keySet();
    private final AtomicLong decoded = new AtomicLong();
    private final List<Map<String, Object>> changes = new CopyOnWriteArrayList<>();
    private final Table<Object> cities = Table.of("cities", this::decode).withIndex(BY_GROUP);
    private final Table<Object> provinces =
            Table.of("provinces", json -> decode(json.toUpperCase(Locale.ROOT)));
    private SnapsyncClient client;
    private Dataset<Object> dataset;
    private Snapshot<Object> held;
    private Dataset<Product> products;

    /** Some fields of the benchmark's records. */
    record Product(String id, String title, int price, int stock) {
    }

    private Driver() {
    }

    /** Runs commands until the input ends. It leaves the client open on purpose. */
    public static void main(String[] args) throws IOException, InterruptedException {
        Driver driver = new Driver();
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            try {
                print(driver.run(JSON.readTree(line)));
            } catch (RuntimeException error) {
                print(Map.of("error", String.valueOf(error.getMessage())));
            }
        }
    }

    private Map<String, ?> run(JsonNode command) throws InterruptedException {
        String op = command.path("op").asText();
        return switch (op) {
            case "open" -> open(command);
            case "state" -> state();
            case "get" -> Collections.singletonMap("value", dataset.get(text(command, "key")));
            case "find" -> find(text(command, "group"), command.path("held").asBoolean());
            case "table" -> table(command);
            case "hold" -> hold();
            case "held" -> describe(held);
            case "close" -> close();
            case "follow" -> follow(command);
            case "time_reads" -> ReadTimer.compare(products, command.path("reads").asInt());
            default -> throw new IllegalArgumentException("unknown op: " + op);
        };
    }

    private Map<String, ?> open(JsonNode command) {
        client = SnapsyncClient.builder(nodes(command))
                .name(text(command, "name"))
                .token(text(command, "token"))
                .ca(path(command, "ca"))
                .cacheDir(path(command, "cache_dir"))
                .pollWait(seconds(command.path("wait_seconds").asDouble(25)))
                .build();
        DatasetOptions<Object> options = options(command.path("tables").asBoolean())
                .withTimeout(seconds(command.path("timeout_seconds").asDouble(30)));
        dataset = client.dataset(text(command, "dataset"), options);
        dataset.onChange(change -> {
            throw new IllegalStateException("this listener always fails");
        });
        dataset.onChange(change -> changes.add(Map.of(
                "old", change.before().version(),
                "new", change.after().version(),
                "keys", change.keys())));
        return OK;
    }

    private DatasetOptions<Object> options(boolean hasTables) {
        if (hasTables) {
            return DatasetOptions.ofTables(cities, provinces)
                    .withValidator(snapshot -> validate(snapshot.table(cities)));
        }
        return DatasetOptions.decodeWith(this::decode)
                .withIndex(BY_GROUP)
                .withValidator(Driver::validate);
    }

    private Object decode(String json) throws IOException {
        decoded.incrementAndGet();
        if (json.contains("undecodable")) {
            throw new IOException("cannot decode this");
        }
        return json;
    }

    private static void validate(Snapshot<Object> snapshot) {
        if (snapshot.containsKey("forbidden")) {
            throw new IllegalArgumentException("has a forbidden key");
        }
        if (!snapshot.find(BY_GROUP, "closed").isEmpty()) {
            throw new IllegalArgumentException("has a closed group");
        }
    }

    private static String groupOf(Object record) {
        String text = (String) record;
        if (text.contains("unindexable")) {
            throw new IllegalArgumentException("cannot index this");
        }
        Matcher match = GROUP.matcher(text);
        return match.find() ? match.group(1) : null;
    }

    private Map<String, ?> find(String group, boolean inHeld) {
        return Map.of(
                "records", inHeld ? held.find(BY_GROUP, group) : dataset.find(BY_GROUP, group));
    }

    private Map<String, ?> table(JsonNode command) {
        Table<Object> table = text(command, "table").equals("cities") ? cities : provinces;
        boolean inHeld = command.path("held").asBoolean();
        Snapshot<Object> view = inHeld ? held.table(table) : dataset.table(table);
        String group = text(command, "group");
        return group == null ? describe(view) : Map.of("records", view.find(BY_GROUP, group));
    }

    private Map<String, ?> state() {
        Map<String, Object> state = describe(dataset.snapshot());
        state.put("age_seconds", dataset.age().toMillis() / 1000.0);
        state.put("error", dataset.error().orElse(null));
        state.put("decoded", decoded.get());
        state.put("changes", changes);
        return state;
    }

    private Map<String, ?> hold() {
        held = dataset.snapshot();
        return OK;
    }

    private static Map<String, Object> describe(Snapshot<Object> snapshot) {
        Map<String, Object> records = new HashMap<>();
        for (String key : snapshot.keySet()) {
            records.put(key, snapshot.get(key));
        }
        return new HashMap<>(Map.of(
                "version", snapshot.version(),
                "deleted", snapshot.isDeleted(),
                "size", snapshot.size(),
                "records", records));
    }

    private Map<String, ?> close() throws InterruptedException {
        if (client != null) {
            client.close();
        }
        long deadline = System.nanoTime() + Duration.ofSeconds(2).toNanos();
        while (!newThreads().isEmpty() && System.nanoTime() - deadline < 0) {
            Thread.sleep(10);
        }
        return Map.of("leftovers", newThreads());
    }

    private List<String> newThreads() {
        return Thread.getAllStackTraces().keySet().stream()
                .filter(thread -> !threadsAtStart.contains(thread))
                .map(Thread::getName)
                .toList();
    }

    private Map<String, ?> follow(JsonNode command) {
        client = SnapsyncClient.builder(nodes(command)).build();
        DatasetOptions<Product> options =
                DatasetOptions.decodeAs(Product.class).withTimeout(Duration.ofMinutes(5));
        products = client.dataset(text(command, "dataset"), options);
        products.onChange(change -> print(Map.of("changed", change.after().version())));
        return OK;
    }

    private static List<String> nodes(JsonNode command) {
        List<String> urls = new ArrayList<>();
        command.path("nodes").forEach(url -> urls.add(url.asText()));
        return urls;
    }

    private static String text(JsonNode command, String field) {
        return command.path(field).textValue();
    }

    private static Path path(JsonNode command, String field) {
        String text = text(command, field);
        return text == null ? null : Path.of(text);
    }

    private static Duration seconds(double seconds) {
        return Duration.ofMillis(Math.round(seconds * 1000));
    }

    private static void print(Map<String, ?> answer) {
        OUTPUT.println(JSON.valueToTree(answer).toString());
    }
}
