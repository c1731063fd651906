// Fields, dialogs, and the toast that confirms an action.
import { useAction } from "../hooks.js";
import { html, useEffect, useId, useLayoutEffect, useRef, useState } from "../preact.js";
import { Notice } from "./layout.js";

/**
 * With `options`, an object or a map from each value to its label, it is a select. The empty value
 * comes first.
 */
export function Field({ label, hint, options, as = "input", isInline, onValue, ...rest }) {
  const id = useId();
  const shared = { id, "aria-describedby": hint && `${id}-hint`, ...rest };
  if (onValue) shared.onInput = (event) => onValue(event.target.value);
  const option = ([value, text]) =>
    html`<option key=${value} value=${value} defaultSelected=${value === rest.defaultValue}>${text}</option>`;
  return html`
    <div class="field ${isInline ? "inline" : ""}">
      <label for=${id}>${label}</label>
      ${
        options
          ? html`<select ...${shared}>${(options instanceof Map
              ? [...options]
              : Object.entries(options)
            )
              .sort(([a], [b]) => !b - !a)
              .map(option)}</select>`
          : html`<${as} autocomplete="off" ...${shared} />`
      }
      ${hint && html`<small id="${id}-hint">${hint}</small>`}
    </div>
  `;
}

export const Check = ({ label, ...rest }) =>
  html`<label class="check"><input type="checkbox" ...${rest} />${label}</label>`;

export const Search = ({ label, onValue }) => html`
  <input type="search" aria-label=${label} placeholder=${label} maxlength="128"
    onInput=${(event) => onValue(event.target.value.trim())} />
`;

/**
 * `onSubmit` gets the form's data. The dialog closes when it has succeeded, unless it returns
 * false. With no `verb` it only has a button that closes it. Work that has begun goes on when it
 * closes, and the button says so, unless `onClose` ends that work and `isCancellable` is set.
 */
export function Dialog({ title, verb, isDanger, isCancellable, onSubmit, onClose, children }) {
  const [element, action, id] = [useRef(), useAction(), useId()];
  const close = () => element.current?.close();
  useLayoutEffect(() => element.current.showModal(), []);
  function submit(event) {
    event.preventDefault();
    const form = new FormData(event.target);
    action.run(async () => (await onSubmit(form)) === false || close());
  }
  const leave = action.isBusy && !isCancellable ? "Close" : "Cancel";
  return html`
    <dialog ref=${element} aria-labelledby=${id} onClose=${onClose}>
      <form class="stack" onSubmit=${submit}>
        <h2 id=${id}>${title}</h2>
        ${children}
        <${Notice}>${action.error?.message}<//>
        <div class="row end">
          <button type="button" onClick=${close}>${verb ? leave : "Done"}</button>
          ${
            verb &&
            html`<button class="primary ${isDanger && "danger"}" aria-disabled=${action.isBusy}>
            ${action.isBusy ? "Working…" : verb}
          </button>`
          }
        </div>
      </form>
    </dialog>
  `;
}

/**
 * What to render, and a function that opens a kind of dialog with its properties. Those stay as they
 * were then, while `live` ones follow the page.
 */
export function useDialog(live) {
  const [shown, setShown] = useState();
  const open = (Kind, properties) => () => setShown({ Kind, properties });
  const onClose = () => setShown((now) => (now === shown ? null : now));
  return [
    shown &&
      html`<${shown.Kind} key=${shown} ...${live} ...${shown.properties} onClose=${onClose} />`,
    open,
  ];
}

/** Asks before something that cannot be undone. The focus begins on the button that cancels. */
export const Confirm = ({ text, ...dialog }) =>
  html`<${Dialog} isDanger ...${dialog}><p>${text}</p><//>`;

export const showToast = (text) => dispatchEvent(new CustomEvent("toast", { detail: text }));

export function Toast() {
  const [text, setText] = useState("");
  useEffect(() => {
    let timer;
    function show(event) {
      setText(event.detail);
      clearTimeout(timer);
      timer = setTimeout(setText, 5000, "");
    }
    addEventListener("toast", show);
    return () => removeEventListener("toast", show);
  }, []);
  return html`<div class="toast" role="status">${text && html`<p>${text}</p>`}</div>`;
}
