// Polls the report and draws the page from it.

import { LiftChart, ShareChart, armColour, element, swatch, theme, times } from "./charts.js";

const POLL_MS = 1000;
const FIRST_ROWS = 10;
const CATCHING_UP = 50000;
const VERDICTS = {
  empty: "Waiting for outcomes",
  too_little_data: "Too little data",
  no_holdout: "No comparison",
  undecided: "Undecided",
  lift: "Better than random",
  loss: "Worse than random",
};
const ALARMS = {
  sample_ratio: "Sample ratio mismatch",
  clicks_stopped: "Clicks have stopped",
  outcomes_stopped: "Outcomes have stopped",
  outcomes_missed: "Counts were lost",
  kafka_unreachable: "Not reading from Kafka",
  checkpoint_failing: "Checkpoints are failing",
};
const ROLES = { holdout: "random choice", learn: "explores and learns", deploy: "best estimate", control: "the site’s own ranking", shadow: "another system’s choice" };
const LEFT_OUT = { stale: "decided too late", not_shown: "never displayed", other: "excluded for another cause", unreadable: "unreadable" };
const SORT_KEYS = {
  id: (arm) => arm.id,
  shown: (arm) => arm.base.impressions + arm.lifted.impressions,
  base: (arm) => arm.base.ctr ?? -Infinity,
  lifted: (arm) => arm.lifted.ctr ?? -Infinity,
  ratio: (arm) => arm.relative_ctr ?? -Infinity,
};

const $ = (id) => document.getElementById(id);
const count = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 1 });
const moment = (ms) => new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
const tone = ({ low, high }) => (low > 1 ? "good" : high < 1 ? "bad" : "");
const interval = ({ low, high }) => `${low.toFixed(2)}–${high.toFixed(2)}`;
const note = (text) => element("span", "note", text);

const view = { range: "all", sort: "shown", descending: true, allRows: false };
const liftChart = new LiftChart($("lift-chart"));
const shareChart = new ShareChart($("share-chart"));
let report;

// Rewards need not be clicks. A mean that is no probability is shown as a plain number.
function rate(ctr) {
  if (ctr == null) return "–";
  return ctr >= 0 && ctr <= 1 ? `${(ctr * 100).toFixed(2)}%` : ctr.toPrecision(3);
}

// Leaves unchanged content alone, so that a selection survives and screen readers stay quiet.
function fill(id, ...children) {
  const fresh = element("div", "", ...children);
  if (fresh.innerHTML !== $(id).innerHTML) $(id).replaceChildren(...fresh.childNodes);
}

function showStatus(kind, text) {
  $("status").className = `status ${kind}`;
  fill("status", text);
}

function drawHealth() {
  const { topic, connected, lag } = report.sidecar;
  fill("topic", topic);
  if (!connected) showStatus("behind", "Waiting for Kafka");
  else if (lag > CATCHING_UP) showStatus("behind", `Catching up: ${count(lag)} to go`);
  else showStatus("live", "Live");
  fill("alarms", ...report.alarms.map(({ name, message }) => element("p", "alarm", element("b", "", ALARMS[name]), " ", message)));
  const leftOut = Object.entries({ ...report.excluded, unreadable: report.unreadable })
    .filter(([, number]) => number)
    .map(([cause, number]) => `${count(number)} ${LEFT_OUT[cause]}`);
  fill("left-out", leftOut.length ? `Not counted: ${leftOut.join(", ")}.` : "");
}

function drawVerdict({ verdict, from }) {
  $("verdict").className = `card verdict ${verdict.state}`;
  fill("verdict-label", VERDICTS[verdict.state]);
  const sentence = report.sidecar.restored ? verdict.text : "The stored totals have not been read yet.";
  const [finding, detail = ""] = sentence.split(/(?=\()|(?<=: )/);
  fill("verdict-text", finding, element("span", "", detail));
  const advice = view.range === "all" ? "The interval holds however often you look." : "Judge by all time: a moving window will sometimes mislead.";
  fill(
    "verdict-note",
    from == null
      ? "An outcome appears when its impression’s click window closes, by default after ten minutes. This page updates by itself."
      : `Impressions from ${moment(from)} to ${moment(report.to)}. ${advice}`,
  );
}

function bucketCard([name, bucket]) {
  const figures = element("p", "big", element("span", "", element("b", "", rate(bucket.ctr)), note("CTR")));
  if (bucket.relative_ctr != null) {
    figures.append(element("span", "", element("b", tone(bucket), times(bucket.relative_ctr)), note(interval(bucket))));
  }
  const totals = [`${count(bucket.impressions)} impressions`, `${count(bucket.clicks)} clicks`];
  if (bucket.users) totals.push(`~${count(bucket.users)}\u00a0users`);
  const title = element("h2", "", swatch(theme(name)), name, note(ROLES[name]));
  const card = element("div", "card", title, figures, element("p", "note", totals.join(" · ")));
  if (bucket.slots?.length > 1) {
    card.append(element("p", "note", `By slot: ${bucket.slots.map((slot) => rate(slot.ctr)).join(" · ")}`));
  }
  return card;
}

function armRow(arm) {
  const ratio = arm.relative_ctr == null ? [note("too little data")] : [element("span", tone(arm), times(arm.relative_ctr)), note(interval(arm))];
  return element(
    "tr",
    "",
    element("td", "", swatch(armColour(arm.id)), arm.id),
    element("td", "optional", count(SORT_KEYS.shown(arm))),
    element("td", "", rate(arm.base.ctr)),
    element("td", "", rate(arm.lifted.ctr)),
    element("td", "", ...ratio),
  );
}

function drawArms() {
  const key = SORT_KEYS[view.sort];
  const wanted = $("filter").value.toLowerCase();
  const arms = report.arms
    .filter((arm) => arm.id.toLowerCase().includes(wanted))
    .sort((a, b) => ((key(a) > key(b)) - (key(a) < key(b))) * (view.descending ? -1 : 1));
  $("arms-card").hidden = !report.arms.length;
  fill("arms", ...arms.slice(0, view.allRows ? Infinity : FIRST_ROWS).map(armRow));
  $("more").hidden = arms.length <= FIRST_ROWS;
  fill("more", view.allRows ? "Show fewer" : `Show all ${arms.length}`);
  const others = SORT_KEYS.shown(report.other_arms);
  fill("other-arms", others ? `Older and rarer arms, not listed, were shown ${count(others)} times.` : "");
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.parentNode.ariaSort = button.dataset.sort !== view.sort ? null : view.descending ? "descending" : "ascending";
  }
}

function draw() {
  if (!report) return;
  const part = report.windows[view.range] ?? report;
  for (const button of $("ranges").children) button.ariaPressed = button.dataset.range === view.range;
  drawHealth();
  drawVerdict(part);
  $("figures").hidden = $("ranges").hidden = report.from == null;
  if (report.from == null) return;
  fill("buckets", ...Object.entries(part.buckets).map(bucketCard));
  const uncompared = part.verdict.state === "no_holdout";
  liftChart.show(report.charts[view.range], uncompared ? "This chart needs a holdout." : "This chart starts once there are enough clicks, in two periods.");
  shareChart.show(report.charts[view.range]);
  drawArms();
}

async function poll() {
  const fresh = await fetch("report", { signal: AbortSignal.timeout(5000) })
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("disconnected", !fresh);
  $("offline").hidden = Boolean(fresh);
  if (fresh) {
    report = fresh;
    return draw();
  }
  showStatus("down", "Disconnected");
  const since = report ? ` These figures are from ${moment(report.sidecar.now)}.` : "";
  fill("offline", element("b", "", "The sidecar is not answering"), `${since} This page keeps trying.`);
}

function change(changes) {
  Object.assign(view, changes);
  draw();
}

document.addEventListener("click", ({ target }) => {
  const { range, sort } = target.dataset;
  if (range) change({ range });
  if (sort) change({ sort, descending: sort === view.sort ? !view.descending : sort !== "id" });
  if (target.id === "more") change({ allRows: !view.allRows });
});
$("filter").addEventListener("input", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
poll();
