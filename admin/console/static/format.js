// Numbers and times, as people read them.
const NONE = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];

export const integer = (n) => (n == null ? NONE : Math.round(n).toLocaleString("en"));
export const short = (n) => (n == null ? NONE : compact.format(n < 1000 ? +n.toFixed(1) : n));
export const percent = (share) => `${(100 * share).toFixed(share && share < 0.1 ? 1 : 0)}%`;
export const counted = (n, noun) => `${integer(n)} ${noun}${n === 1 ? "" : "s"}`;
export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

export const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

export function duration(ms) {
  if (ms == null) return NONE;
  if (ms < 1000) return `${+ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  return ms < 120_000 ? `${+(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60_000)} min`;
}

export function bytes(n) {
  const power = Math.min(Math.floor(Math.log2(n || 1) / 10), 4);
  return `${+(n / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function fromNow(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
  return unit ? relative.format(Math.trunc(seconds / size), unit) : "just now";
}

/** A time in the browser's zone, which it names. */
export const dateTime = (time) =>
  new Date(time).toLocaleString("en", { dateStyle: "medium", timeStyle: "long", hourCycle: "h23" });

/** The short name of the browser's zone, for times that cannot each carry it. */
export const zone = (time = Date.now()) =>
  new Intl.DateTimeFormat("en", { timeZoneName: "short" })
    .formatToParts(new Date(time))
    .find(({ type }) => type === "timeZoneName").value;

/** A key that is its own tenant goes by its name, which other keys may have had too. */
export const tenantOf = (row) =>
  row.tenant === row.key_id ? `${row.key_name} (${row.key_id})` : row.tenant;
