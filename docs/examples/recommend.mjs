// Asks `banditstream serve` what to show, and reports a click. Node 18 or newer: node recommend.mjs URL
import { randomUUID } from "node:crypto";

const [url = "http://127.0.0.1:8000"] = process.argv.slice(2);
const BUDGET_MS = Number(process.env.BUDGET_MS ?? 50);

async function post(path, body, timeoutMs) {
  const response = await fetch(url + path, {
    method: "POST",
    headers: { Authorization: `Bearer ${process.env.BANDITSTREAM_SERVE_KEY ?? ""}` },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (!response.ok) throw new Error(`${response.status}: ${await response.text()}`);
  return response;
}

// What to show. The id is null for the fallback, whose clicks must not be reported.
async function recommend(user, context, candidates) {
  const id = randomUUID();
  try {
    return await (await post("/v1/decide", { id, user, context, candidates }, BUDGET_MS)).json();
  } catch (error) {
    console.error(`showing our own first choice: ${error.message}`);
    // The server may have decided all the same. Unseen, that must not be learned as disliked.
    post("/v1/reward", { id, shown: false }, 15_000).catch(console.error);
    return { id: null, arms: [candidates[0].id] };
  }
}

const decision = await recommend("u7", { device: "phone" }, [
  { id: "boots", features: { score: 0.91 } },
  { id: "sandals", features: { score: 0.4 } },
]);
console.log(JSON.stringify(decision));
if (decision.id) await post("/v1/reward", { id: decision.id, arm: decision.arms[0] }, 15_000);
