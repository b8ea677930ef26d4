// Polls the report and draws the page from it. The address holds the view, so a reload or a link keeps it.

import { PAGE_ROWS, drawArms } from "./arms.js";
import { LiftChart, ShareChart } from "./charts.js";
import { followFeatures } from "./features.js";
import { $, amount, count, element, fill, interval, note, percent, swatch, theme, times, tone } from "./text.js";

const POLL_MS = 1000;
const CATCHING_UP = 50000;
const BASES = { control: "your own ranking", holdout: "random" };
const VERDICTS = {
  empty: () => "Waiting for outcomes",
  too_little_data: () => "Too little data",
  no_holdout: ({ bucket }) => (bucket === "shadow" ? "Shadow mode" : "No comparison"),
  undecided: () => "Undecided",
  lift: ({ against }) => `Better than ${BASES[against]}`,
  loss: ({ against }) => `Worse than ${BASES[against]}`,
};
const ALARMS = {
  loss: "Clear loss",
  sample_ratio: "Sample ratio mismatch",
  clicks_stopped: "Clicks have stopped",
  outcomes_excluded: "Outcomes are being left out",
  outcomes_stopped: "Outcomes have stopped",
  outcomes_missed: "Counts were lost",
  kafka_unreachable: "Not reading from Kafka",
  checkpoint_failing: "Checkpoints are failing",
};
const FROZEN = { outcomes_stopped: "No outcomes", outcomes_excluded: "Not counting" };
const ROLES = {
  holdout: "random choice",
  control: "your own ranking",
  learn: "explores and learns",
  deploy: "best estimate",
  shadow: "another system’s choice",
};
const LEFT_OUT = {
  stale: "decided too late",
  not_shown: "never displayed",
  overflow: "with no memory for their windows",
  outage: "open while rewards could not be stored",
  conflict: "given different arms by two clients",
  other: "excluded for another cause",
  unreadable: "unreadable",
};
const START = { placement: null, range: "all", search: "", sort: "shown", descending: true, page: 0 };

const moment = (ms) => new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
const liftChart = new LiftChart($("lift-chart"));
const shareChart = new ShareChart($("share-chart"));
let view, report, timer;
let asked = 0;

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const choice = (name) => [...document.querySelectorAll(`[data-${name}]`)].map((each) => each.dataset[name]).find((each) => each === given.get(name));
  view = {
    placement: given.get("placement"),
    range: choice("range") ?? START.range,
    search: given.get("search") ?? "",
    sort: choice("sort") ?? START.sort,
    descending: given.get("descending") !== "false",
    page: Math.min(Math.max(parseInt(given.get("page")) || 0, 0), 1e6),
  };
  $("filter").value = view.search;
  poll();
}

function change(changes) {
  Object.assign(view, changes);
  const unusual = Object.entries(view).filter(([name, value]) => value !== START[name]);
  history.replaceState(null, "", `#${new URLSearchParams(unusual)}`);
  if ("range" in changes) draw();
  else poll();
}

function showStatus(kind, text) {
  $("status").className = `status ${kind}`;
  fill("status", text);
}

function drawHealth({ sidecar, alarms }) {
  const { topic, connected, restored, lag } = sidecar;
  const frozen = alarms.map(({ name }) => FROZEN[name]).find(Boolean);
  fill("topic", topic);
  if (!connected) showStatus("behind", "Waiting for Kafka");
  else if (!restored || lag > CATCHING_UP) showStatus("behind", lag ? `Catching up: ${count(lag)} to go` : "Catching up");
  else if (frozen) showStatus("down", frozen);
  else showStatus("live", "Live");
  fill("alarms", ...alarms.map(({ name, message }) => element("p", "alarm", element("b", "", ALARMS[name]), " ", message)));
}

function drawPlacements() {
  const names = [...new Set([...report.placements, report.placement])];
  $("placement").hidden = !names.some(Boolean);
  fill("placement", ...names.map((name) => new Option(name || "No placement", name)));
  $("placement").value = report.placement;
  $("json").href = `report?${new URLSearchParams({ placement: report.placement })}`;
}

function drawVerdict({ verdict, from, buckets }) {
  const leftOut = Object.entries({ ...report.excluded, unreadable: report.unreadable })
    .filter(([, number]) => number)
    .map(([cause, number]) => `${count(number)} ${LEFT_OUT[cause]}`);
  fill("left-out", leftOut.length ? `Not counted: ${leftOut.join(", ")}.` : "");
  $("verdict").className = `card verdict ${verdict.state}`;
  fill("verdict-label", VERDICTS[verdict.state](verdict));
  const sentence = report.sidecar.restored ? verdict.text : "The totals will show once they are up to date.";
  const [finding, detail = ""] = sentence.split(/(?=\()|(?<=: )/);
  fill("verdict-text", finding, element("span", "", detail));
  const spoken = verdict.against === "control" ? buckets[verdict.bucket] : {};
  const beside = spoken.low == null ? "" : `Against random choice it is ${times(spoken.relative_ctr)} (${interval(spoken)}). `;
  const advice = view.range === "all" ? "The interval holds however often you look." : "Judge by all time: a moving window will sometimes mislead.";
  fill(
    "verdict-note",
    from == null
      ? "An outcome appears when its impression’s click window closes, by default after ten minutes. This page updates by itself."
      : `${beside}Impressions from ${moment(from)} to ${moment(report.to)}. ${advice}`,
  );
  fill("capped", report.capped?.text ?? "");
}

// With several slots, a rate is for each arm shown, as in the table, and the sum for a visit goes beside it.
function rates(bucket) {
  const clicks = report.unit === "clicks";
  const slate = bucket.showings > bucket.impressions;
  const format = clicks ? percent : amount;
  const each = bucket.showings ? bucket.clicks / bucket.showings : null;
  const name = clicks ? (slate ? "CTR a slot" : "CTR") : `reward a ${slate ? "slot" : "visit"}`;
  const more = [];
  if (slate) more.push(`${amount(bucket.ctr)} ${report.unit} a visit`);
  if ((slate || !clicks) && bucket.rewarded_share != null) more.push(`${percent(bucket.rewarded_share)} of visits ${clicks ? "clicked" : "rewarded"}`);
  const lines = more.length ? [more.join(" · ")] : [];
  if (bucket.slots?.length > 1) lines.push(`By slot: ${bucket.slots.map((slot) => format(slot.ctr)).join(" · ")}`);
  return [element("p", "big", element("b", "", format(each)), note(name)), ...lines.map((line) => element("p", "note", line))];
}

function bucketCard([name, bucket]) {
  const ratios = [[bucket.vs_control, "control"], [bucket, "random"], [bucket.estimated_gain, "this, estimated for the model"]]
    .filter(([ratio]) => ratio?.low != null)
    .map(([ratio, base]) => element("p", "ratio", element("b", tone(ratio), times(ratio.relative_ctr)), ` ${base} `, note(interval(ratio))));
  const totals = [`${count(bucket.impressions)}\u00a0impressions`, `${count(bucket.clicks)}\u00a0${report.unit}`];
  if (bucket.users) totals.push(`~${count(bucket.users)}\u00a0users`);
  const title = element("h2", "", swatch(theme(name)), name, note(ROLES[name]));
  return element("div", "card", title, ...rates(bucket), ...ratios, element("p", "note totals", totals.join(" · ")));
}

function draw() {
  if (!report) return;
  const part = report.windows[view.range] ?? report;
  for (const button of $("ranges").children) button.ariaPressed = button.dataset.range === view.range;
  drawPlacements();
  followFeatures(report.placement);
  drawVerdict(part);
  $("figures").hidden = $("ranges").hidden = report.from == null;
  if (report.from == null) return;
  const onlyShadow = part.verdict.bucket === "shadow";
  fill("buckets", ...Object.entries(part.buckets).filter(([name]) => !onlyShadow || name === "shadow").map(bucketCard));
  for (const card of document.querySelectorAll(".charted")) card.hidden = onlyShadow;
  const chart = report.charts[view.range];
  const base = part.verdict.against ?? "holdout";
  fill("lift-title", `${report.unit === "clicks" ? "CTR" : "Reward"} relative to the ${base}`);
  const whyEmpty = part.verdict.state === "no_holdout" ? "This chart needs a holdout or a control." : "This chart starts once there are enough rewards, in two periods.";
  liftChart.show(chart.ts, base === "control" ? chart.vs_control : chart.buckets, base, whyEmpty);
  shareChart.show(chart);
  drawArms(report, view);
}

async function poll() {
  clearTimeout(timer);
  const mine = ++asked;
  const { placement, search, sort, descending, page } = view;
  const query = new URLSearchParams({ search, sort, descending, offset: page * PAGE_ROWS, limit: PAGE_ROWS, wait: false });
  if (placement !== null) query.set("placement", placement);
  const response = await fetch(`report?${query}`, { signal: AbortSignal.timeout(5000) }).catch(() => null);
  const fresh = response?.ok ? await response.json().catch(() => null) : null;
  if (mine !== asked) return;
  if (response?.status === 400 && placement) return change({ placement: null });
  if (fresh?.placement === "" && fresh.placements.length && !fresh.placements.includes("")) return change({ placement: fresh.placements[0] });
  if (fresh?.sidecar.restored && page && !fresh.arms.length) return change({ page: 0 });
  timer = setTimeout(poll, POLL_MS);
  // A sidecar that has just started has no figures yet: the last ones stay, greyed.
  const current = fresh && (fresh.sidecar.restored || !report?.sidecar.restored);
  document.body.classList.toggle("old", !current);
  $("offline").hidden = Boolean(current);
  if (fresh) drawHealth(fresh);
  else showStatus("down", "Disconnected");
  if (current) {
    report = fresh;
    return draw();
  }
  const since = report ? ` These figures are from ${moment(report.sidecar.now)}.` : "";
  fill("offline", element("b", "", fresh ? "The sidecar has restarted" : "The sidecar is not answering"), `${since} This page keeps trying.`);
}

document.addEventListener("click", ({ target }) => {
  const { range, sort, turn } = target.dataset;
  if (range) change({ range });
  if (sort) change({ sort, descending: sort === view.sort ? !view.descending : sort !== "id", page: 0 });
  if (turn) change({ page: Math.max(0, view.page + Number(turn)) });
});
$("filter").addEventListener("input", () => change({ search: $("filter").value, page: 0 }));
$("placement").addEventListener("change", () => change({ placement: $("placement").value, page: 0 }));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
addEventListener("hashchange", readAddress);
readAddress();
