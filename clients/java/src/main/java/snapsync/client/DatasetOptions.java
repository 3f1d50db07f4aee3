package snapsync.client;

import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import com.fasterxml.jackson.databind.node.JsonNodeFactory;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;

/**
 * Says how to load a dataset. It is immutable, so each {@code with} method returns a copy.
 *
 * <pre>{@code
 * DatasetOptions.decodeAs(Plan.class).withValidator(Plans::check).withTimeout(ofMinutes(2))
 * }</pre>
 */
public final class DatasetOptions<T> {
    private static final Duration DEFAULT_TIMEOUT = Duration.ofSeconds(30);
    private static final ObjectMapper DEFAULT_MAPPER = new ObjectMapper()
            .disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES)
            .disable(DeserializationFeature.ACCEPT_FLOAT_AS_INT)
            .enable(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS)
            .setNodeFactory(new JsonNodeFactory(true));

    private final Decoder<T> decoder;
    private final Validator<T> validator;
    private final List<Index<T, ?>> indexes;
    private final List<Table<?>> tables;
    private final Duration timeout;

    private DatasetOptions(Decoder<T> decoder, List<Table<?>> tables) {
        this(decoder, snapshot -> { }, List.of(), tables, DEFAULT_TIMEOUT);
    }

    private DatasetOptions(Decoder<T> decoder, Validator<T> validator,
            List<Index<T, ?>> indexes, List<Table<?>> tables, Duration timeout) {
        this.decoder = Objects.requireNonNull(decoder, "decoder");
        this.validator = Objects.requireNonNull(validator, "validator");
        this.indexes = indexes;
        this.tables = tables;
        this.timeout = timeout;
    }

    /**
     * Has Jackson decode records as the given type. Unknown fields are ignored. A number is
     * rounded only if the type asks for a {@code double} or a {@code float}.
     */
    public static <T> DatasetOptions<T> decodeAs(Class<T> type) {
        ObjectReader reader = DEFAULT_MAPPER.readerFor(Objects.requireNonNull(type, "type"));
        return decodeWith(reader::readValue);
    }

    /** Decodes records with the caller's own function. */
    public static <T> DatasetOptions<T> decodeWith(Decoder<T> decoder) {
        return new DatasetOptions<>(decoder, List.of());
    }

    /** Gives each of these tables its own type. The records of other tables stay JSON text. */
    public static DatasetOptions<Object> ofTables(Table<?>... tables) {
        List<Table<?>> list = List.of(tables);
        if (list.stream().map(Table::prefix).distinct().count() < list.size()) {
            throw new IllegalArgumentException("two tables have the same name: " + list);
        }
        return new DatasetOptions<>(json -> json, list);
    }

    /** Sets the check that each version must pass before it is served. */
    public DatasetOptions<T> withValidator(Validator<T> validator) {
        return new DatasetOptions<>(decoder, validator, indexes, tables, timeout);
    }

    /** Adds an index. It is kept for each version, and is ready when the validator gets that. */
    public DatasetOptions<T> withIndex(Index<T, ?> index) {
        if (!tables.isEmpty()) {
            throw new IllegalArgumentException("with tables, add the index to its table instead");
        }
        List<Index<T, ?>> extended = new ArrayList<>(indexes);
        extended.add(Objects.requireNonNull(index, "index"));
        return new DatasetOptions<>(decoder, validator, extended, tables, timeout);
    }

    /** Sets how long to wait for the first version. The default is 30 seconds. */
    public DatasetOptions<T> withTimeout(Duration timeout) {
        if (timeout.isNegative() || timeout.isZero()) {
            throw new IllegalArgumentException("the timeout must be positive");
        }
        return new DatasetOptions<>(decoder, validator, indexes, tables, timeout);
    }

    /** Uses the decoder of the key's table, or else the dataset's. With tables, T is Object. */
    @SuppressWarnings("unchecked")
    T decode(String key, String json) throws Exception {
        for (Table<?> table : tables) {
            if (key.startsWith(table.prefix())) {
                return (T) table.decoder().decode(json);
            }
        }
        return decoder.decode(json);
    }

    List<Table<?>> tables() {
        return tables;
    }

    Decoder<T> decoder() {
        return decoder;
    }

    Validator<T> validator() {
        return validator;
    }

    List<Index<T, ?>> indexes() {
        return indexes;
    }

    Duration timeout() {
        return timeout;
    }
}
