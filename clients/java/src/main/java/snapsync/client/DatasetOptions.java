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
    private final Duration timeout;

    private DatasetOptions(Decoder<T> decoder, Validator<T> validator,
            List<Index<T, ?>> indexes, Duration timeout) {
        this.decoder = Objects.requireNonNull(decoder, "decoder");
        this.validator = Objects.requireNonNull(validator, "validator");
        this.indexes = indexes;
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
        return new DatasetOptions<>(decoder, snapshot -> { }, List.of(), DEFAULT_TIMEOUT);
    }

    /** Sets the check that each version must pass before it is served. */
    public DatasetOptions<T> withValidator(Validator<T> validator) {
        return new DatasetOptions<>(decoder, validator, indexes, timeout);
    }

    /** Adds an index. It is kept for each version, and is ready when the validator gets that. */
    public DatasetOptions<T> withIndex(Index<T, ?> index) {
        List<Index<T, ?>> extended = new ArrayList<>(indexes);
        extended.add(Objects.requireNonNull(index, "index"));
        return new DatasetOptions<>(decoder, validator, extended, timeout);
    }

    /** Sets how long to wait for the first version. The default is 30 seconds. */
    public DatasetOptions<T> withTimeout(Duration timeout) {
        if (timeout.isNegative() || timeout.isZero()) {
            throw new IllegalArgumentException("the timeout must be positive");
        }
        return new DatasetOptions<>(decoder, validator, indexes, timeout);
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
