// The table of arms. The sidecar searches, sorts and pages it.

import { armColour } from "./charts.js";
import { $, amount, count, element, fill, interval, note, percent, swatch, times, tone } from "./text.js";

export const PAGE_ROWS = 20;

function armRow(arm, rate) {
  const side = ({ ctr, impressions }) => element("td", "", rate(ctr), note(`of ${count(impressions)}`));
  const ratio = arm.relative_ctr == null ? [note("too little data")] : [element("span", tone(arm), times(arm.relative_ctr)), note(interval(arm))];
  return element(
    "tr",
    "",
    element("td", "", swatch(armColour(arm.id)), arm.id),
    element("td", "", count(arm.base.impressions + arm.lifted.impressions)),
    side(arm.base),
    side(arm.lifted),
    element("td", "", ...ratio),
  );
}

export function drawArms({ arms, arms_found: found, unit }, view) {
  const first = view.page * PAGE_ROWS;
  const figure = unit === "clicks" ? "CTR" : "Reward";
  $("arms-card").hidden = !found && !view.search;
  fill("arms-note", `All time. ${figure} for each time that an arm was shown: in the holdout (base), and where the model chose it (lifted).`);
  fill("arms", ...arms.map((arm) => armRow(arm, unit === "clicks" ? percent : amount)));
  const place = `${count(first + 1)}–${count(first + arms.length)} of ${count(found)}`;
  const doubtful = ["base", "lifted"].includes(view.sort) ? ". Rates from under 100 showings come last." : "";
  fill("found", found ? place + doubtful : `No arm matches “${view.search.trim()}”.`);
  $("previous").disabled = !first;
  $("next").disabled = first + PAGE_ROWS >= found;
  $("previous").hidden = $("next").hidden = found <= PAGE_ROWS;
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.parentNode.ariaSort = button.dataset.sort !== view.sort ? null : view.descending ? "descending" : "ascending";
  }
}
