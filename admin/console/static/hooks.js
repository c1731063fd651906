// How pages read from the API, and act on it.
import { ApiError, call, withQuery } from "./api.js";
import { useEffect, useState } from "./preact.js";

const PAGE_ROWS = 25;
const RETRY_SECONDS = 3;
const PATIENCE_SECONDS = 10;

/**
 * The answer to `route`, or to `read(signal)` if that is given, asked again every so many seconds.
 * The last answer stays until the next has come. A hidden tab asks nothing.
 */
export function useAnswer(route, { every, read } = {}) {
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  useEffect(() => {
    if (!route) return;
    const leaving = new AbortController();
    let timer;
    async function ask(isFirst) {
      let wait = every;
      if (isFirst || !document.hidden) {
        const late = AbortSignal.timeout(PATIENCE_SECONDS * 1000);
        const signal = AbortSignal.any([leaving.signal, late]);
        try {
          const data = await (read ? read(signal) : call("GET", route, { signal }));
          if (!leaving.signal.aborted) setState({ data, route });
        } catch (cause) {
          if (leaving.signal.aborted) return;
          const error = cause instanceof ApiError ? cause : new ApiError(cause.message, 0);
          setState((old) => ({ data: old.route === route ? old.data : undefined, route, error }));
          wait = error.status && error.status < 500 ? every : RETRY_SECONDS;
        }
      } else wait ??= RETRY_SECONDS;
      if (wait && !leaving.signal.aborted) timer = setTimeout(ask, wait * 1000);
    }
    ask(true);
    return () => {
      leaving.abort();
      clearTimeout(timer);
    };
  }, [route, round]);
  return { ...state, isStale: state.route !== route, reload: () => setRound((n) => n + 1) };
}

/** One page of a list at a time. Another query starts from the first. */
export function usePages(route, query = {}, every = undefined) {
  const question = withQuery(route, query);
  const [trail, setTrail] = useState({ question, cursors: [] });
  const cursors = trail.question === question ? trail.cursors : [];
  const page = withQuery(route, { ...query, limit: PAGE_ROWS, cursor: cursors.at(-1) });
  const answer = useAnswer(page, { every });
  const go = (cursors) => () => setTrail({ question, cursors });
  const next = !answer.isStale && answer.data?.next_cursor;
  return {
    ...answer,
    number: cursors.length + 1,
    back: cursors.length ? go(cursors.slice(0, -1)) : null,
    forward: next ? go([...cursors, next]) : null,
  };
}

/** Runs one piece of work at a time, and keeps its error. */
export function useAction() {
  const [state, setState] = useState({});
  async function run(work) {
    if (state.isBusy) return;
    setState({ isBusy: true });
    try {
      await work();
      setState({});
    } catch (error) {
      setState({ error });
    }
  }
  return { ...state, run };
}

/** The value, once typing has paused. */
export function useSettled(value) {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(setSettled, 200, value);
    return () => clearTimeout(timer);
  }, [value]);
  return settled;
}

/** The latest of the values that it has had, each with its `time`. */
export function useHistory(value, most) {
  const [history, setHistory] = useState([]);
  useEffect(() => {
    if (value) setHistory([...history, { ...value, time: Date.now() / 1000 }].slice(-most));
  }, [value]);
  return history;
}
