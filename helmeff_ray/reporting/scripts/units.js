// Figures as units.py writes them, and the small helpers that the other scripts share.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values)];
const ascending = (values, key = (value) => value) => [...values].sort((a, b) => key(a) - key(b));
const last = (values) => values[values.length - 1];

function grouped(values, key) {
  const groups = new Map();
  for (const value of values) {
    if (!groups.has(key(value))) groups.set(key(value), []);
    groups.get(key(value)).push(value);
  }
  return groups;
}

function element(tag, text, parent) {
  const made = document.createElement(tag);
  made.textContent = text;
  return parent.appendChild(made);
}

function fixed(value, decimals = 0) {
  const [whole, fraction] = value.toFixed(decimals).split(".");
  const withCommas = whole.replace(/\B(?=(\d{3})+$)/g, ",");
  return fraction ? `${withCommas}.${fraction}` : withCommas;
}

const figure = (value) => fixed(value, value ? Math.max(0, 2 - Math.floor(Math.log10(Math.abs(value)))) : 0);
const percent = (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
const dollars = (amount) => `$${amount >= 1 ? fixed(amount, 2) : figure(amount)}`;
const energy = (joules) => (joules < 360000 ? `${figure(joules)} J` : `${figure(joules / 3.6e6)} kWh`);

function duration(seconds) {
  const [, size, unit] = [[0.9995, 1e-3, "ms"], [180, 1, "s"], [7200, 60, "min"], [Infinity, 3600, "h"]].find(([limit]) => seconds < limit);
  return `${figure(seconds / size)} ${unit}`;
}

const withMargin = ({ runtime, high }) => duration(runtime) + (high === null ? "" : ` ±${percent(high / runtime - 1)}`);

function someOf(names) {
  const MOST_NAMED = 4;
  return names.slice(0, MOST_NAMED).join(", ") + (names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : "");
}
