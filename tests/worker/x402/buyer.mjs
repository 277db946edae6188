// x402's TypeScript client, unmodified. Each line of input is a command, and gets a line of output.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const [installed, settings] = process.argv.slice(2);
const { key, rpcUrl, network, token } = JSON.parse(settings);
const require = createRequire(`${installed}/`);
const { wrapFetchWithPayment, x402Client } = require("@x402/fetch");
const { toClientEvmSigner } = require("@x402/evm");
const { BatchSettlementEvmScheme } = require("@x402/evm/batch-settlement/client");
const { createPublicClient, http } = require("viem");
const { privateKeyToAccount } = require("viem/accounts");

const chain = createPublicClient({ transport: http(rpcUrl), ccipRead: false });
const signer = toClientEvmSigner(privateKeyToAccount(key), chain);
let scheme, client;

async function losing(request) {
  const response = await fetch(request);
  if (response.status === 402) return response;
  await response.text();
  throw new Error("The response was lost.");
}

const commands = {
  forget() {
    scheme = new BatchSettlementEvmScheme(signer);
    client = x402Client.fromConfig({
      schemes: [{ network, client: scheme }],
      spendControls: { allowedAssets: [{ network, asset: token }] },
    });
  },
  async post({ url, body, lose }) {
    const request = { method: "POST", body: JSON.stringify(body) };
    const response = await wrapFetchWithPayment(lose ? losing : fetch, client)(url, request);
    const headers = Object.fromEntries(response.headers);
    return { status: response.status, headers, text: await response.text() };
  },
  refund: ({ url, amount }) => scheme.refund(url, amount ? { amount } : {}),
};

commands.forget();
for await (const line of createInterface({ input: process.stdin })) {
  const { command, ...options } = JSON.parse(line);
  try {
    console.log(JSON.stringify({ result: (await commands[command](options)) ?? null }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.message }));
  }
}
