// The times and the series of the Usage page's chart.
import { call, withQuery } from "../api.js";
import { short } from "../format.js";
import { fromPicos, roundMoney, toPicos } from "../money.js";
import { tenantFilter } from "../tenant-filter.js";

export const DAY = 86400;
export const MAX_POINTS = 1000;
const SECONDS = { minute: 60, hour: 3600, day: DAY };
const CHARTED = 5;
const HOURLY_DAYS = 7; // A range of up to so many days is drawn by hour,
const HOURS_KEPT_DAYS = 90; // if it began no longer ago than this.

const formatCount = (count) => short(Number(count));
/** Amounts are BigInts, so that sums of money are exact. */
export const MEASURES = {
  tokens: {
    amount: (row) => BigInt(row.prompt_tokens + row.completion_tokens),
    format: formatCount,
  },
  requests: { amount: (row) => BigInt(row.requests), format: formatCount },
  cost: { amount: (row) => toPicos(row.cost), format: (picos) => roundMoney(fromPicos(picos)) },
};

export const iso = (seconds) => new Date(1000 * seconds).toISOString();
export const sum = (amounts) => amounts.reduce((a, b) => a + b, 0n);

function span(period, start, length, timeZone) {
  const barSeconds = SECONDS[period];
  const times = Array.from({ length }, (_, index) => start + barSeconds * index);
  const query = { since: iso(start), until: iso(start + barSeconds * length) };
  return { period, barSeconds, times, timeZone, query };
}

/** The latest `count` periods. Days are UTC's. */
export function latest(count, period) {
  const start = (Math.floor(Date.now() / 1000 / SECONDS[period]) - count + 1) * SECONDS[period];
  return span(period, start, count, period === "day" ? "UTC" : undefined);
}

/** The days from `first` to `last`, each as YYYY-MM-DD. */
export function between(first, last) {
  const start = Date.parse(first) / 1000;
  const days = (Date.parse(last) / 1000 - start) / DAY + 1;
  const isHourly = days <= HOURLY_DAYS && Date.now() / 1000 - start < HOURS_KEPT_DAYS * DAY;
  return isHourly ? span("hour", start, 24 * days, "UTC") : span("day", start, days, "UTC");
}

function labelOf(row, group, rows) {
  if (group !== "key_id") return row.tenant_name ?? row[group];
  const isShared = rows.some((other) => other !== row && other.key_name === row.key_name);
  return isShared ? `${row.key_name} (${row.key_id})` : row.key_name;
}

/** The largest few each get a series, and one more holds the rest. */
export async function readSeries({ span, group, measure, may }, signal) {
  const { amount } = MEASURES[measure];
  const ask = async (more) =>
    (await call("GET", withQuery("usage", { ...span.query, ...more }), { signal })).data;
  async function overTime(filter) {
    const rows = await ask({ ...filter, group_by: span.period, limit: MAX_POINTS });
    const byTime = new Map(rows.map((row) => [Date.parse(row.time) / 1000, amount(row)]));
    return span.times.map((time) => byTime.get(time) ?? 0n);
  }
  const largest = await ask({ group_by: group, order: measure, limit: CHARTED + 1 });
  async function seriesOf(row) {
    const value = group === "tenant" ? await tenantFilter(row.tenant, may, signal) : row[group];
    try {
      return [{ label: labelOf(row, group, largest), values: await overTime({ [group]: value }) }];
    } catch (error) {
      if (error.status !== 409) throw error;
      return []; // Its name is ambiguous, and its id is unknown. It counts among the rest.
    }
  }
  const series = (await Promise.all(largest.slice(0, CHARTED).map(seriesOf))).flat();
  if (largest.length > series.length) {
    const rest = (total, at) => total - sum(series.map(({ values }) => values[at]));
    const values = (await overTime({})).map(rest).map((n) => (n > 0 ? n : 0n));
    series.push({ label: "All others", values });
  }
  return { span, measure, series };
}
