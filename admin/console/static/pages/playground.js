// The page for chatting with a model, an adapter or an alias, or with two side by side.
import { session, stream } from "../api.js";
import { counted, duration, integer } from "../format.js";
import { useKeptState } from "../kept-state.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../preact.js";
import { Field, Form, invalid } from "../ui/forms.js";
import { Card, Heading, Notice } from "../ui/layout.js";
import { ModelNameField } from "../ui/model-fields.js";

const REDRAW_MS = 50; // A redraw for each token of a fast model would leave no time for Stop.
const NEW_PANE = { model: "", turns: [] };
const DEFAULT_FIELDS = { message: "", system: "", temperature: "0", max_tokens: "256", key: "" };
const PARAMS = ["messages", "temperature", "max_tokens", "key"]; // Those that have a field.

function Timing({ of: { usage, started, first, ended, finish } }) {
  if (!usage) return null;
  const speed = (1000 * (usage.completion_tokens - 1)) / (ended - first);
  const parts = [
    `${counted(usage.prompt_tokens, "token")} in, ${integer(usage.completion_tokens)} out`,
    first && `first after ${duration(first - started)}`,
    speed > 0 && ended - first > 1 && `${integer(speed)} tokens/s`,
    finish === "length" && "cut at the limit",
  ];
  return html`<small>${parts.filter(Boolean).join(" · ")}</small>`;
}

const Turn = ({ of: turn, isAwaited }) => html`
  <p class="user">${turn.question}</p>
  <div>
    ${
      turn.reasoning &&
      html`<details><summary class="quiet">Reasoning</summary><p
      class="quiet">${turn.reasoning}</p></details>`
    }
    <p>${turn.answer || (isAwaited && !turn.ended && "…")}</p>
    ${!isAwaited && !turn.usage && !turn.error && html`<small>Stopped</small>`}
    <${Notice}>${turn.error}<//>
    <${Timing} of=${turn} />
  </div>
`;

const generates = (model) => model?.kind === "generation";

function Pane({ label, model, onModel, turns, isRunning, ...field }) {
  const thread = useRef();
  useLayoutEffect(() => thread.current.scrollTo(0, thread.current.scrollHeight), [turns]);
  return html`
    <${Card}>
      <${ModelNameField} label=${label} value=${model} onValue=${onModel}
        offers=${({ base }) => !base || generates(base)} ...${field} />
      <div class="thread" ref=${thread} role="log" aria-label="Chat with ${label}" tabindex="0">
        ${
          turns.length
            ? turns.map(
                (turn) => html`<${Turn} of=${turn}
                isAwaited=${isRunning && turn === turns.at(-1)} />`,
              )
            : html`<p
          class="empty">Send a message.</p>`
        }
      </div>
    <//>
  `;
}

/** Streams one reply. `onTurn` gets the turn as it grows. Returns any refusal. */
async function answer(body, options, question, onTurn) {
  const turn = { question, answer: "", reasoning: "", started: performance.now() };
  let refusal, timer;
  function redraw() {
    timer = null;
    onTurn({ ...turn });
  }
  redraw();
  try {
    for await (const {
      choices: [choice],
      usage,
    } of stream("chat/completions", { body, ...options })) {
      turn.answer += choice?.delta.content ?? "";
      turn.reasoning += choice?.delta.reasoning_content ?? "";
      turn.first ??= turn.answer || turn.reasoning ? performance.now() : null;
      Object.assign(turn, { usage, finish: choice?.finish_reason ?? turn.finish });
      timer ??= setTimeout(redraw, REDRAW_MS);
    }
  } catch (error) {
    if (error.name !== "AbortError") {
      const isOfKey = error.status === 401 && options.key !== session.key();
      if (!turn.first) refusal = isOfKey ? invalid("key", error.text) : error;
      turn.error = PARAMS.includes(refusal?.param) ? "Not sent." : error.message;
    }
  }
  clearTimeout(timer);
  onTurn({ ...turn, ended: performance.now(), isRefused: Boolean(refusal) });
  return refusal;
}

function request(form, model, turns, question) {
  const said = (role, content) => (content ? [{ role, content }] : []);
  const earlier = turns.filter((turn) => turn.answer);
  return {
    model,
    messages: [
      ...said("system", form.get("system").trim()),
      ...earlier.flatMap((turn) => [
        ...said("user", turn.question),
        ...said("assistant", turn.answer),
      ]),
      ...said("user", question),
    ],
    temperature: Number(form.get("temperature")),
    max_tokens: Number(form.get("max_tokens")),
    stream: true,
    stream_options: { include_usage: true },
  };
}

export function Playground({ me, may, models }) {
  const [panes, setPanes] = useKeptState(me, "chats", [NEW_PANE, NEW_PANE]);
  const [isComparing, setComparing] = useKeptState(me, "comparing", false);
  const [fields, setFields] = useKeptState(me, "chat-fields", DEFAULT_FIELDS);
  const [error, setError] = useState();
  const shown = panes.slice(0, isComparing ? 2 : 1);
  const [running, setRunning] = useState();
  useEffect(() => () => running?.abort(), [running]);
  const edit = (index, change) =>
    setPanes((all) => all.map((pane, at) => (at === index ? { ...pane, ...change } : pane)));

  // An empty field means the default model, unless only another can chat.
  const usual = (models.areSeveral && models.here.find(generates)?.name) || "default";
  const placeholder = models.areSeveral
    ? `${usual}, or another model, adapter or alias`
    : "The base model, or an adapter's name";

  async function send(form) {
    const [question, stop] = [form.get("message").trim(), new AbortController()];
    if (running || !question) return;
    const options = { signal: stop.signal, key: form.get("key").trim() || session.key() };
    setFields((now) => ({ ...now, message: "" }));
    setError(null);
    setRunning(stop);
    async function reply(pane, index) {
      const turns = pane.turns.filter((turn) => !(turn.isRefused && turn.question === question));
      const body = request(form, pane.model.trim() || usual, turns, question);
      const onTurn = (turn) => edit(index, { turns: [...turns, turn] });
      const refusal = await answer(body, options, question, onTurn);
      if (refusal) setFields((now) => ({ ...now, message: now.message || question }));
      if (PARAMS.includes(refusal?.param)) setError(refusal);
    }
    await Promise.all(shown.map(reply));
    setRunning(null);
  }
  function sendOnEnter(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  const cleared = panes.map((pane) => ({ ...pane, turns: [] }));
  const kept = (name) => ({
    name,
    value: fields[name],
    onValue: (value) => setFields((now) => ({ ...now, [name]: value })),
  });
  return html`
    <${Heading} title="Playground"
      about="Chat with ${models.areSeveral ? "any" : "the"} model or an adapter. It counts as the key's usage.">
      <button disabled=${Boolean(running)} aria-pressed=${isComparing}
        onClick=${() => setComparing(!isComparing)}>Compare two</button>
      <button disabled=${Boolean(running)} onClick=${() => setPanes(cleared)}>Clear</button>
    <//>
    <div class="columns">
      ${shown.map(
        (pane, index) => html`
          <${Pane} label=${index ? "Second model" : "Model"}
            ...${{ may, models, placeholder }} ...${pane} isRunning=${Boolean(running)}
            onModel=${(model) => edit(index, { model })} />
        `,
      )}
    </div>
    <${Form} class="card stack" error=${error} onSubmit=${send}>
      <div class="composer">
        <${Field} as="textarea" label="Message" param="messages" rows="2"
          ...${kept("message")} onKeyDown=${sendOnEnter} />
        ${
          running
            ? html`<button key="stop" type="button" onClick=${() => running.abort()}>Stop</button>`
            : html`<button key="send" class="primary">Send</button>`
        }
      </div>
      <div class="pairs">
        <${Field} label="System message" ...${kept("system")} placeholder="The model's own" />
        <${Field} label="Temperature" ...${kept("temperature")} type="number" min="0"
          step="any" required />
        <${Field} label="Max tokens" ...${kept("max_tokens")} type="number" min="1"
          required />
        <${Field} label="Chat with another key" ...${kept("key")}
          type="password" placeholder="Yours" />
      </div>
    <//>
  `;
}
