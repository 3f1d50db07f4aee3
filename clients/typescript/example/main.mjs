// Prints the name of the plan `team`: node main.mjs http://127.0.0.1:8080

import { Client } from "snapsync";

const client = new Client({ nodes: [process.argv[2]] });
try {
  const plans = await client.dataset("plans");
  console.log(plans.get("team").name);
} finally {
  await client.close();
}
