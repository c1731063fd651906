// The card that shows how the models share each device's memory.
import { bytes } from "../format.js";
import { useQuery } from "../hooks.js";
import { html } from "../preact.js";
import { Bar, Legend, colourOf } from "../ui/charts.js";
import { Card, Loaded } from "../ui/layout.js";

/** A model has its colour by its place in `order`, so that it is the same on every device. */
function Device({ title, of: { models, total_bytes: total }, order }) {
  const names = [...new Set([...order, ...Object.keys(models)])];
  const held = names
    .map((label, index) => ({ label, colour: colourOf(index) }))
    .filter(({ label }) => Object.hasOwn(models, label));
  const sizes = held.map(({ label }) => models[label]);
  const used = sizes.reduce((a, b) => a + b, 0);
  const colours = held.map(({ colour }) => colour);
  const parts = held.map(({ label }) => ({ label, text: bytes(models[label]) }));
  const shares = parts.map(({ label, text }) => `${label} ${text}`).join(", ");
  const free = { label: "Free", text: bytes(Math.max(total - used, 0)) };
  return html`
    <div class="stack device">
      <div class="row apart">
        <h3>${title}</h3><span class="quiet">${bytes(used)} of ${bytes(total)}</span>
      </div>
      <${Bar} isTall values=${sizes} total=${total} colours=${colours}
        label="${title}: ${shares || "no model"}" />
      <${Legend} parts=${[...parts, free]} colours=${[...colours, "var(--line)"]} />
    </div>
  `;
}

export function DeviceMemory({ models, status }) {
  const devices = useQuery("devices", { every: 2 });
  const isCpu = status?.device === "cpu";
  const order = models.all.map(({ name }) => name);
  const device = (one) =>
    html`<${Device} title=${isCpu ? "CPU" : `GPU ${one.index}`} of=${one} order=${order} />`;
  const all = ({ data }) =>
    data.length
      ? html`<div class="columns">${data.map(device)}</div>`
      : html`<p class="empty">It is known once the default model has started.</p>`;
  return html`
    <${Card} title="${isCpu ? "Memory" : "GPU memory"} by model">
      <${Loaded} answer=${devices}>${all}<//>
    <//>
  `;
}
