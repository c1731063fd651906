// Headings, cards, badges and notices.
import { fromNow, dateTime, words } from "../format.js";
import { html } from "../preact.js";

const TONES = {
  good: "ready done completed success active current device",
  warn: "starting paused asleep draining staged pending refused behind cancelling",
  busy: "running joining loading downloading changing validating in_progress finalizing",
  bad: "failed lost unavailable expired offline down",
};

export const Heading = ({ title, about, children }) => html`
  <header class="row apart">
    <div><h1 tabindex="-1">${title}</h1><p class="quiet">${about}</p></div>
    <div class="row">${children}</div>
  </header>
`;

export const Card = ({ title, actions, children }) => html`
  <section class="card stack">
    ${
      title &&
      html`<div class="row apart"><h2>${title}</h2><div
      class="row">${actions}</div></div>`
    }
    ${children}
  </section>
`;

export const Stat = ({ label, value, note }) => html`
  <div class="card"><dt>${label}</dt><dd>${value}<small>${note}</small></dd></div>
`;

export const Facts = ({ of }) => html`
  <dl class="facts">
    ${Object.entries(of).map(([name, value]) => value && html`<dt>${name}</dt><dd>${value}</dd>`)}
  </dl>
`;

export function Badge({ of }) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(of));
  return html`<span class="badge ${tone}">${words(of)}</span>`;
}

export const Notice = ({ tone = "bad", children }) =>
  children && html`<p class="notice ${tone}" role="alert">${children}</p>`;

export const When = ({ time, otherwise = "–" }) =>
  time
    ? html`<time datetime=${time} title=${dateTime(time)}>${fromNow(time)}</time>`
    : html`<span class="quiet">${otherwise}</span>`;

/** Shows `children(data)` once there are any, and says so if they could not be renewed. */
export const Loaded = ({ answer: { data, error }, children }) => html`
  <${Notice}>${error && (error.status || !data) ? error.message : null}<//>
  ${data ? children(data) : !error && html`<p class="empty" role="status">Loading…</p>`}
`;
