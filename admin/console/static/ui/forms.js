// Forms and their fields, dialogs, and the toast that tells an action's outcome.
import { ApiError, session } from "../api.js";
import { useAction } from "../hooks.js";
import {
  createContext,
  html,
  useContext,
  useEffect,
  useId,
  useLayoutEffect,
  useRef,
  useState,
} from "../preact.js";
import { explain } from "../wording.js";
import { Notice } from "./layout.js";

const Fault = createContext({}); // A form's `error`, and the name of the `field` that shows it.

/** An error that the page finds by itself, to show beside the field named `param`. */
export const invalid = (param, text) => new ApiError(text, 400, param);

/** The field that `param` names or lies in, as `models.0` lies in `models`. */
const fieldOf = (form, param) =>
  [...(form?.querySelectorAll("[data-field]") ?? [])].find(({ dataset }) =>
    `${param}.`.startsWith(`${dataset.field}.`),
  );

/**
 * Shows `error` beside the field that its `param` names, until that is edited. Any other error goes
 * between the children and the `footer`. `onSubmit` gets the form's data.
 */
export function Form({ error, footer, onSubmit, children, ...rest }) {
  const element = useRef();
  const [corrected, setCorrected] = useState();
  const field = error?.param && fieldOf(element.current, error.param);
  useEffect(() => field?.querySelector("input, select, textarea")?.focus(), [error]);
  function submit(event) {
    event.preventDefault();
    onSubmit(new FormData(event.target));
  }
  const fault = field && error !== corrected ? { error, field: field.dataset.field } : {};
  return html`
    <form ref=${element} onSubmit=${submit}
      onInput=${({ target }) => field?.contains(target) && setCorrected(error)} ...${rest}>
      <${Fault.Provider} value=${fault}>${children}<//>
      <${Notice}>${!field && error?.message}<//>
      ${footer}
    </form>
  `;
}

/** The text of the form's error, if that is about the field `name`. */
function useFault(name, label) {
  const { error, field } = useContext(Fault);
  // What follows a comma or a bracket in a label only says how to fill the field in.
  return error && field === name && explain(error.text, error.param, label.split(/,| \(/)[0]);
}

const FaultText = ({ id, children }) =>
  children && html`<small id=${id} class="bad" role="alert">${children}</small>`;

/**
 * With `options`, an object or a map from each value to its label, it is a select. The empty value
 * comes first. `param` is the API's name for it, where that is not its `name`.
 */
export function Field({ label, hint, options, as = "input", isInline, onValue, param, ...rest }) {
  const id = useId();
  const name = param ?? rest.name;
  const fault = useFault(name, label);
  const notes = [fault && `${id}-fault`, hint && `${id}-hint`].filter(Boolean).join(" ");
  const shared = {
    id,
    "aria-describedby": notes || null,
    "aria-invalid": fault ? true : null,
    ...rest,
  };
  if (onValue) shared.onInput = (event) => onValue(event.target.value);
  const option = ([value, text]) =>
    html`<option key=${value} value=${value} defaultSelected=${value === rest.defaultValue}>${text}</option>`;
  return html`
    <div class="field ${isInline ? "inline" : ""}" data-field=${name}>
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
      <${FaultText} id="${id}-fault">${fault}<//>
      ${hint && html`<small id="${id}-hint">${hint}</small>`}
    </div>
  `;
}

/** Several controls that are one field to the API, such as checkboxes. */
export function Fieldset({ label, name, children }) {
  const [id, fault] = [useId(), useFault(name, label)];
  return html`
    <fieldset data-field=${name} aria-describedby=${fault ? id : null}>
      <legend>${label}</legend>
      ${children}
      <${FaultText} id=${id}>${fault}<//>
    </fieldset>
  `;
}

export const Check = ({ label, ...rest }) =>
  html`<label class="check"><input type="checkbox" ...${rest} />${label}</label>`;

export const Search = ({ label, onValue }) => html`
  <input type="search" aria-label=${label} placeholder=${label} maxlength="128"
    onInput=${(event) => onValue(event.target.value.trim())} />
`;

/**
 * `onSubmit` gets the form's data and a signal. The dialog closes when it has succeeded, unless it
 * returns false. With no `verb` it only has a button that closes it, and `dismiss` names that button
 * where "Cancel" could be taken for the verb.
 *
 * If it closes meanwhile, the work goes on, as the button says, and a toast shows any error. With
 * `isCancellable` the signal is aborted instead, and `onSubmit` must then end or undo its work.
 */
export function Dialog({
  title,
  verb,
  dismiss = "Cancel",
  isDanger,
  isCancellable,
  onSubmit,
  onClose,
  children,
}) {
  const [element, action, id] = [useRef(), useAction(), useId()];
  const running = useRef(); // The work that has begun.
  const close = () => element.current?.close();
  function leave() {
    if (isCancellable) running.current?.abort();
    running.current = null;
  }
  useLayoutEffect(() => {
    element.current.showModal();
    return leave;
  }, []);
  async function work(form) {
    const { signal } = (running.current = new AbortController());
    try {
      if ((await onSubmit(form, signal)) !== false) close();
    } catch (error) {
      if (element.current?.open) throw error;
      if (error.name !== "AbortError") showFailure(`${title.replace(/\?$/, "")}: ${error.message}`);
    } finally {
      running.current = null;
    }
  }
  function closed() {
    leave();
    // The button that opened it, to which the focus returns, may have gone meanwhile.
    const focused = document.activeElement;
    if (focused === document.body || element.current?.contains(focused)) {
      document.querySelector("h1")?.focus({ preventScroll: true });
    }
    onClose();
  }
  const back = action.isBusy && !isCancellable ? "Close" : dismiss;
  const buttons = html`
    <div class="row end">
      <button type="button" onClick=${close}>${verb ? back : "Done"}</button>
      ${
        verb &&
        html`<button class="primary ${isDanger && "danger"}" aria-disabled=${action.isBusy}>
        ${action.isBusy ? "Working…" : verb}
      </button>`
      }
    </div>
  `;
  return html`
    <dialog ref=${element} aria-labelledby=${id} onClose=${closed}>
      <${Form} class="stack" error=${action.error} footer=${buttons}
        onSubmit=${(form) => action.run(() => work(form))}>
        <h2 id=${id}>${title}</h2>
        ${children}
      <//>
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

const emit = (type) => (text) => dispatchEvent(new CustomEvent(type, { detail: text }));
export const showToast = emit("toast");
/** A toast that stays until it is dismissed. */
export const showFailure = emit("failure");

export function Toast() {
  const [text, setText] = useState("");
  const [failures, setFailures] = useState([]);
  useEffect(() => {
    let timer;
    function show(event) {
      setText(event.detail);
      clearTimeout(timer);
      timer = setTimeout(setText, 5000, "");
    }
    const unmount = new AbortController();
    const options = { signal: unmount.signal };
    addEventListener("toast", show, options);
    addEventListener("failure", (event) => setFailures((all) => [...all, event]), options);
    session.addEventListener("signed-out", () => setFailures([]), options);
    return () => unmount.abort();
  }, []);
  const failure = (one) => html`
    <div class="notice bad" role="alert">
      ${one.detail}
      <button class="slim"
        onClick=${() => setFailures(failures.filter((other) => other !== one))}>Dismiss</button>
    </div>
  `;
  return html`
    <div class="toast">
      ${failures.map(failure)}
      <div role="status">${text && html`<p>${text}</p>`}</div>
    </div>
  `;
}
