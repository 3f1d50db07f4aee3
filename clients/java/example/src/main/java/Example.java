import snapsync.client.Dataset;
import snapsync.client.SnapsyncClient;

/** Reads the dataset {@code plans} from a node, and prints the name of one plan. */
public final class Example {
    record Plan(String id, String name) {
    }

    private Example() {
    }

    /** Takes the node's URL as its argument. */
    public static void main(String[] args) {
        try (SnapsyncClient client = SnapsyncClient.builder(args[0]).build()) {
            Dataset<Plan> plans = client.dataset("plans", Plan.class);
            System.out.println(plans.get("team").name());
        }
    }
}
