// Elements, numbers and ids as the page shows them. Users' text only ever becomes text nodes.

const LABEL_LENGTH = 34;

export const $ = (id) => document.getElementById(id);
export const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
export const count = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 2 });
export const percent = (share) => (share == null ? "–" : `${(share * 100).toFixed(2)}%`);
export const amount = (value) => value?.toLocaleString("en-US", { minimumSignificantDigits: 3, maximumSignificantDigits: 4 }) ?? "–";
export const times = (value) => `${value.toFixed(value >= 100 ? 0 : 2)}×`;
export const interval = ({ low, high }) => `${low.toFixed(2)}–${high.toFixed(2)}`;
export const tone = ({ low, high }) => (low > 1 ? "good" : high < 1 ? "bad" : "");
export const note = (text) => element("span", "note", text);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function swatch(colour) {
  const node = element("i", "swatch");
  node.style.background = colour;
  return node;
}

// Leaves unchanged content alone, so that a selection survives and screen readers stay quiet.
export function fill(id, ...children) {
  const fresh = element("div", "", ...children);
  if (fresh.innerHTML !== $(id).innerHTML) $(id).replaceChildren(...fresh.childNodes);
}

function shared(a, b) {
  let at = 0;
  while (at < a.length && a[at] === b[at]) at++;
  return at;
}

// Short labels that differ as the ids do. A long id is shown from the word at which it parts from the
// id most like it; where even that is ambiguous, it is shown whole.
export function labels(ids) {
  const short = ids.map((id) => {
    const letters = [...id];
    if (letters.length <= LABEL_LENGTH) return id;
    const parting = Math.max(0, ...ids.filter((other) => other !== id).map((other) => shared(letters, [...other])));
    const word = letters.slice(0, parting).findLastIndex((letter) => "/?&=:".includes(letter)) + 1;
    const first = Math.min(Math.max(word, parting - LABEL_LENGTH + 8), letters.length - LABEL_LENGTH);
    const last = first + LABEL_LENGTH;
    return `${first ? "…" : ""}${letters.slice(first, last).join("")}${last < letters.length ? "…" : ""}`;
  });
  return short.map((label, at) => (short.indexOf(label) === short.lastIndexOf(label) ? label : ids[at]));
}
