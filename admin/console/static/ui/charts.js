// Charts over time, by uPlot, and bars of shares.
import uPlot from "../libraries/uplot.js";
import { html, useEffect, useRef, useState } from "../preact.js";

// These stand out on both themes' cards.
export const COLOURS = ["#4c6ef5", "#12a594", "#e08a00", "#c455c9", "#e5534b", "#8b93a3"];
const DAY = 86400;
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
  return series.map(({ values }) => (sums = values.map((value, i) => value + (sums[i] ?? 0))));
}

/** Days begin at UTC's midnight, so their dates are UTC's. */
function timeLabels(plot, ticks, _, __, step) {
  const isDaily = plot.data[0][1] - plot.data[0][0] >= DAY;
  const date = { month: "short", day: "numeric", timeZone: isDaily ? "UTC" : undefined };
  const time = { hourCycle: "h23", timeStyle: step < 60 ? "medium" : "short" };
  return ticks.map((tick) => new Date(1000 * tick).toLocaleString("en", step < DAY ? time : date));
}

function options(element, series, { format, isStacked, isDaily, height, onCursor }) {
  const style = getComputedStyle(element);
  const axis = { stroke: style.color, font: `11px ${style.fontFamily}`, ticks: { show: false } };
  const drawn = series.map((_, index) => ({
    stroke: COLOURS[index],
    points: { show: false },
    ...(isStacked
      ? { fill: COLOURS[index], width: 0, paths: uPlot.paths.bars({ size: [0.75, 48] }) }
      : { fill: `${COLOURS[index]}14`, width: 2 }),
  }));
  const step = (plot) => (isStacked ? (plot.data[0][1] - plot.data[0][0]) / 2 : 0);
  return {
    width: element.clientWidth,
    height,
    padding: [8, 24, 0, 0],
    ...(isDaily && { tzDate: (time) => uPlot.tzDate(new Date(1000 * time), "Etc/UTC") }),
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false } },
    hooks: { setCursor: [(plot) => onCursor(plot.cursor.idx)] },
    scales: {
      x: { range: (plot, least, most) => [least - step(plot), most + step(plot)] },
      y: { range: (_, __, most) => [0, Math.max(most * 1.1, 4)] },
    },
    axes: [
      { ...axis, grid: { show: false }, size: 24, space: 90, values: timeLabels },
      { ...axis, grid: { stroke: GRID, width: 1 }, size: 44, values: (_, all) => all.map(format) },
    ],
    series: [{}, ...(isStacked ? drawn.reverse() : drawn)],
  };
}

/** The legend has the values under the pointer, or else `summary` of each series. */
export function Chart({ label, times, series, format, summary, isStacked, height = 170 }) {
  const [element, plot] = [useRef(), useRef()];
  const [cursor, onCursor] = useState(null);
  const isDaily = times[1] - times[0] >= DAY;
  const [theme, setTheme] = useState(0);
  const data = [times, ...(isStacked ? stacked(series).reverse() : series.map((s) => s.values))];
  useEffect(() => {
    const settings = options(element.current, series, {
      format,
      isStacked,
      isDaily,
      height,
      onCursor,
    });
    const chart = (plot.current = new uPlot(settings, data, element.current));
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
  }, [series.length, isDaily, theme]);
  useEffect(() => plot.current.setData(data), [JSON.stringify(data)]);
  const parts = series.map(({ label, values }) => ({
    label,
    text: format(cursor == null ? summary(values) : values[cursor]),
  }));
  return html`
    <div class="chart" ref=${element} role="img" aria-label=${label} />
    <${Legend} parts=${parts} />
  `;
}
