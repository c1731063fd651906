// Charts over time, by uPlot, and bars of shares.
import uPlot from "../libraries/uplot.js";
import { html, useEffect, useRef, useState } from "../preact.js";

// These stand out on both themes' cards.
export const COLOURS = ["#4c6ef5", "#12a594", "#e08a00", "#c455c9", "#e5534b", "#8b93a3"];
const DAY = 86400;
const DATE = { month: "short", day: "numeric" };
const GRID = "#8b93a32e";

/** Past the end of `COLOURS`, hues go round by the golden angle, so that neighbours differ. */
export const colourOf = (index) => COLOURS[index] ?? `hsl(${index * 137.5} 55% 50%)`;

export const Legend = ({ parts, colours = COLOURS }) => html`
  <ul class="legend">
    ${parts.map(
      ({ label, text }, index) => html`
        <li>
          <span class="swatch" style=${{ background: colours[index] }} />${label}
          ${" "}<strong>${text}</strong>
        </li>
      `,
    )}
  </ul>
`;

/** `label` says in words what the bar shows. */
export const Bar = ({ values, total, label, isTall, colours = COLOURS }) => html`
  <div class="bar ${isTall && "tall"}" role="img" aria-label=${label} title=${label}>
    ${values.map((value, index) => {
      const width = `${Math.min((100 * value) / (total || 1), 100)}%`;
      return html`<span style=${{ width, background: colours[index] }} />`;
    })}
  </div>
`;

/** Each series is on top of those before it. The highest is drawn first. */
function stacked(series) {
  let sums = [];
  return series.map((values) => (sums = values.map((value, i) => value + (sums[i] ?? 0))));
}

const written = (time, parts, timeZone) =>
  new Date(1000 * time).toLocaleString("en", { ...parts, hourCycle: "h23", timeZone });

/** A second line gives the date of times, or the year of dates, wherever that changes. */
function timeLabels(ticks, tickSeconds, timeZone) {
  const [fine, coarse] =
    tickSeconds < DAY
      ? [{ timeStyle: tickSeconds < 60 ? "medium" : "short" }, DATE]
      : [DATE, { year: "numeric" }];
  const below = ticks.map((tick) => written(tick, coarse, timeZone));
  return ticks.map(
    (tick, i) => `${written(tick, fine, timeZone)}\n${below[i] === below[i - 1] ? "" : below[i]}`,
  );
}

/** The time of one point, to the precision of the chart's bars. */
function pointLabel(time, barSeconds, timeZone) {
  if (barSeconds >= DAY) return `${written(time, { dateStyle: "medium" }, timeZone)} (UTC)`;
  const clock = { hour: "2-digit", minute: "2-digit", second: barSeconds ? undefined : "2-digit" };
  return written(time, { ...DATE, ...clock, timeZoneName: "short" }, timeZone);
}

function options(element, series, { format, barSeconds = 0, timeZone, height, onCursor }) {
  const style = getComputedStyle(element);
  const axis = { stroke: style.color, font: `11px ${style.fontFamily}`, ticks: { show: false } };
  const drawn = series.map((_, index) => ({
    stroke: COLOURS[index],
    points: { show: false },
    ...(barSeconds
      ? { fill: COLOURS[index], width: 0, paths: uPlot.paths.bars({ size: [0.75, 48] }) }
      : { fill: `${COLOURS[index]}14`, width: 2 }),
  }));
  const timeAxis = {
    grid: { show: false },
    size: 38,
    // No two ticks are closer than two bars are.
    space: (_, __, least, most, width) => Math.max(90, (width * barSeconds) / (most - least) - 1),
    values: (_, ticks, __, ___, tickSeconds) => timeLabels(ticks, tickSeconds, timeZone),
  };
  const valueAxis = {
    grid: { stroke: GRID, width: 1 },
    size: (_, labels) => Math.max(44, ...(labels ?? []).map(({ length }) => 12 + 7 * length)),
    values: (_, ticks) => ticks.map(format),
  };
  return {
    width: element.clientWidth,
    height,
    padding: [8, 24, 0, 0],
    ...(timeZone && { tzDate: (time) => uPlot.tzDate(new Date(1000 * time), timeZone) }),
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false } },
    hooks: { setCursor: [(plot) => onCursor(plot.cursor.idx)] },
    scales: {
      x: { range: ({ data: [all] }) => [all[0] - barSeconds / 2, all.at(-1) + barSeconds / 2] },
      y: { range: (_, __, most) => [0, Math.max(most * 1.1, 4)] },
    },
    axes: [timeAxis, valueAxis].map((own) => ({ ...axis, ...own })),
    series: [{}, ...(barSeconds ? drawn.reverse() : drawn)],
  };
}

/**
 * Lines, or stacked bars that are each `barSeconds` wide. The legend has the time and the values
 * under the pointer, or else `summary` of each series. A value may be a BigInt.
 */
export function Chart({ label, times, series, summary, height = 170, ...settings }) {
  const { format, barSeconds, timeZone } = settings;
  const [element, plot] = [useRef(), useRef()];
  const [cursor, onCursor] = useState(null);
  const [theme, setTheme] = useState(0);
  const heights = series.map(({ values }) => values.map((n) => (n == null ? n : Number(n))));
  const data = [times, ...(barSeconds ? stacked(heights).reverse() : heights)];
  useEffect(() => {
    const all = options(element.current, series, { ...settings, height, onCursor });
    const chart = (plot.current = new uPlot(all, data, element.current));
    const sizes = new ResizeObserver(([box]) =>
      chart.setSize({ width: box.contentRect.width, height }),
    );
    const redraw = () => setTheme(theme + 1);
    sizes.observe(element.current);
    addEventListener("theme", redraw);
    return () => {
      removeEventListener("theme", redraw);
      sizes.disconnect();
      chart.destroy();
    };
  }, [series.length, format, barSeconds, timeZone, theme]);
  useEffect(() => plot.current.setData(data), [JSON.stringify(data)]);
  const time = times[cursor];
  const parts = series.map(({ label, values }) => ({
    label,
    text: format(time ? values[cursor] : summary(values)),
  }));
  return html`
    <div class="chart" ref=${element} role="img" aria-label=${label} />
    <div class="row apart">
      <${Legend} parts=${parts} />
      <small class="pointed">${time && pointLabel(time, barSeconds, timeZone)}</small>
    </div>
  `;
}
