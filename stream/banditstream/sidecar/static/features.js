// Which features the model uses, and which fields it does not.

import { $, element, fill, note } from "./text.js";

const POLL_MS = 3000;
const LISTED = 12;
let followed, timer;
let asked = 0;

function featureRow({ name, of, effect }, largest) {
  const bar = element("i", "bar");
  bar.style.width = `${(100 * effect) / (largest || 1)}%`;
  return element("div", "feature", element("span", "", name, " ", note(of)), element("span", "", bar), note(`±${effect < 1e-6 ? 0 : effect.toLocaleString("en-US", { maximumSignificantDigits: 2 })}`));
}

export function followFeatures(placement) {
  if (placement === followed) return;
  followed = placement;
  $("features-card").hidden = true;
  poll();
}

async function poll() {
  clearTimeout(timer);
  const mine = ++asked;
  const address = `features?${new URLSearchParams({ placement: followed })}`;
  const found = document.hidden ? null : await fetch(address, { signal: AbortSignal.timeout(5000) }).then((response) => response.json()).catch(() => null);
  if (mine !== asked) return;
  timer = setTimeout(poll, POLL_MS);
  if (!found) return;
  const { features, unit, unused } = found;
  fill("features-note", unit ? `How far each typically moves an arm’s estimated ${unit}, against the other arms’.` : "");
  $("features-card").hidden = !features.length && !unused.length;
  fill("features", ...features.slice(0, LISTED).map((each) => featureRow(each, features[0].effect)));
  const more = features.length > LISTED ? [`${features.length - LISTED} more matter less: banditstream model show lists them.`] : [];
  fill("unused", ...more.map((text) => element("p", "note", text)), ...unused.map((text) => element("p", "note capped", text)));
}
