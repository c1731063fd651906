// How pages read from the API, and act on it.
import { ApiError, call, withQuery } from "./api.js";
import { useEffect, useState } from "./preact.js";

const PAGE_ROWS = 25;
const RETRY_SECONDS = 3;
const TIMEOUT_SECONDS = 10;

/**
 * Fetches `route`, or calls `read(signal)` if that is given, and again every `every` seconds.
 * The last answer stays until the next has come. A hidden tab does not poll.
 */
export function useQuery(route, { every, read } = {}) {
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  useEffect(() => {
    if (!route) return;
    const unmount = new AbortController();
    let timer;
    async function poll(isFirst) {
      let wait = every;
      if (isFirst || !document.hidden) {
        const timeout = AbortSignal.timeout(TIMEOUT_SECONDS * 1000);
        const signal = AbortSignal.any([unmount.signal, timeout]);
        try {
          const data = await (read ? read(signal) : call("GET", route, { signal }));
          if (!unmount.signal.aborted) setState({ data, route });
        } catch (cause) {
          if (unmount.signal.aborted) return;
          const error = cause instanceof ApiError ? cause : new ApiError(cause.message, 0);
          setState((old) => ({ data: old.route === route ? old.data : undefined, route, error }));
          wait = error.status && error.status < 500 ? every : RETRY_SECONDS;
        }
      } else wait ??= RETRY_SECONDS;
      if (wait && !unmount.signal.aborted) timer = setTimeout(poll, wait * 1000);
    }
    poll(true);
    return () => {
      unmount.abort();
      clearTimeout(timer);
    };
  }, [route, round]);
  return { ...state, isStale: state.route !== route, reload: () => setRound((n) => n + 1) };
}

/** One page of a list at a time. Another query starts from the first, and an emptied page goes back. */
export function usePages(route, query = {}, every = undefined) {
  const listRoute = withQuery(route, query);
  const [visited, setVisited] = useState({ listRoute, cursors: [] });
  const cursors = visited.listRoute === listRoute ? visited.cursors : [];
  const page = withQuery(route, { ...query, limit: PAGE_ROWS, cursor: cursors.at(-1) });
  const answer = useQuery(page, { every });
  const go = (cursors) => () => setVisited({ listRoute, cursors });
  const next = !answer.isStale && answer.data?.next_cursor;
  const isEmpty = answer.data?.data.length === 0;
  const isPastTheEnd = isEmpty && !answer.isStale && cursors.length > 0;
  useEffect(() => {
    if (isPastTheEnd) setVisited({ listRoute, cursors: cursors.slice(0, -1) });
  }, [isPastTheEnd, page]);
  return {
    ...answer,
    // Only an empty first page means that the list is empty.
    data: isPastTheEnd || (isEmpty && answer.isStale) ? undefined : answer.data,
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
export function useDebounced(value) {
  const [debounced, setDebounced] = useState(value);
  useEffect(() => {
    const timer = setTimeout(setDebounced, 200, value);
    return () => clearTimeout(timer);
  }, [value]);
  return debounced;
}

/** The last `maxLength` values that `value` has had, each with its `time`. */
export function useHistory(value, maxLength) {
  const [history, setHistory] = useState([]);
  useEffect(() => {
    if (value) setHistory([...history, { ...value, time: Date.now() / 1000 }].slice(-maxLength));
  }, [value]);
  return history;
}
