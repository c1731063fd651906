// State that outlasts a visit to another page and a reload, and goes at sign-out.
import { session } from "./api.js";
import { useLayoutEffect, useRef, useState } from "./preact.js";

const PREFIX = "appliance-kept-";

session.addEventListener("signed-out", () => {
  const names = Object.keys(sessionStorage).filter((name) => name.startsWith(PREFIX));
  names.forEach((name) => sessionStorage.removeItem(name));
});

/** As `useState`, for JSON. It is stored only on leaving, since it may change with each token. */
export function useKeptState(me, name, initial) {
  const item = `${PREFIX}${me.id}-${name}`;
  const [value, setValue] = useState(() => JSON.parse(sessionStorage.getItem(item)) ?? initial);
  const latest = useRef();
  latest.current = value;
  useLayoutEffect(() => {
    const ended = new AbortController();
    function store() {
      if (ended.signal.aborted) return;
      try {
        sessionStorage.setItem(item, JSON.stringify(latest.current));
      } catch {
        sessionStorage.removeItem(item); // It is over the browser's quota.
      }
    }
    addEventListener("pagehide", store, { signal: ended.signal });
    session.addEventListener("signed-out", () => ended.abort(), { signal: ended.signal });
    return () => {
      store();
      ended.abort();
    };
  }, [item]);
  return [value, setValue];
}
