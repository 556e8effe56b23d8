// The TypeScript SDK's client, in either major version. See `RemoteClient` for the commands.
//
// node client.cjs URL 1|2 [MODE]

const { createInterface } = require("node:readline");

const [url, major, mode] = process.argv.slice(2);
const isSdk1 = major === "1";
const { Client, StreamableHTTPClientTransport, ElicitRequestSchema } = isSdk1
  ? {
      ...require("@modelcontextprotocol/sdk/client/index.js"),
      ...require("@modelcontextprotocol/sdk/client/streamableHttp.js"),
      ...require("@modelcontextprotocol/sdk/types.js"),
    }
  : require("@modelcontextprotocol/client");

const client = new Client(
  { name: "peer", version: major },
  { capabilities: { elicitation: { form: {} } }, ...(mode && { versionNegotiation: { mode } }) },
);
client.setRequestHandler(isSdk1 ? ElicitRequestSchema : "elicitation/create", async () => ({
  action: "accept",
  content: { name: "Ada" },
}));

function call(name, args, options) {
  const params = { name, arguments: args };
  options = { timeout: 30_000, ...options };
  return isSdk1 ? client.callTool(params, undefined, options) : client.callTool(params, options);
}

const commands = {
  call,
  list_tools: async () => (await client.listTools()).tools.map((tool) => tool.name),
  async cancel_after_progress(name, args, steps) {
    const progress = [];
    const cancellation = new AbortController();
    const onprogress = (step) => {
      if (progress.push([step.progress, step.total]) === steps) cancellation.abort();
    };
    const outcome = await call(name, args, { signal: cancellation.signal, onprogress }).then(JSON.stringify, String);
    if (!cancellation.signal.aborted) throw new Error(`the call ended by itself: ${outcome}`);
    return progress.slice(0, steps);
  },
};

async function main() {
  const transport = new StreamableHTTPClientTransport(new URL(url));
  await client.connect(transport);
  console.log(JSON.stringify({ value: transport.protocolVersion }));
  for await (const line of createInterface({ input: process.stdin })) {
    const [command, ...args] = JSON.parse(line);
    const reply = await commands[command](...args).then(
      (value) => ({ value }),
      (error) => ({ error: String(error) }),
    );
    console.log(JSON.stringify(reply));
  }
  await client.close();
}

main();
