package snapsync.client;

import java.time.Duration;

/** An age that was measured once, and grows with the monotonic clock. */
record Age(Duration measured, long measuredAtNanos) {
    static Age ofSeconds(double seconds) {
        return new Age(Duration.ofMillis(Math.round(seconds * 1000)), System.nanoTime());
    }

    Age plus(Duration more) {
        return new Age(measured.plus(more), measuredAtNanos);
    }

    Duration now() {
        return measured.plusNanos(System.nanoTime() - measuredAtNanos);
    }
}
