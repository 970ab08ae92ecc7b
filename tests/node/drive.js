// Drive an agent with the TypeScript SDK's client, killing its server after the first step.
// Usage: node drive.js STEPS_AS_JSON COMMAND ARGUMENT...   It prints the replies as JSON.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [steps, command, ...args] = process.argv.slice(2);
const [first, ...rest] = JSON.parse(steps);
const replies = [];

async function connect() {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(new StdioClientTransport({ command, args, env: process.env }));
  await client.listTools();
  return client;
}

async function step(client, [action, inputs]) {
  const session = replies.at(-1)?.session;
  const result = await client.callTool({ name: "step", arguments: { action, inputs, session } });
  replies.push(result.structuredContent);
}

const doomed = await connect();
await step(doomed, first);
process.kill(doomed.transport.pid, "SIGKILL");

const heir = await connect();
for (const next of rest) await step(heir, next);
await heir.close();
console.log(JSON.stringify(replies));
