// Preact, with templates that need no compiler. What is put into one is always text.
import htm from "./libraries/htm.js";
import { h } from "./libraries/preact.js";

export { createContext, render } from "./libraries/preact.js";
export {
  useContext,
  useEffect,
  useId,
  useLayoutEffect,
  useRef,
  useState,
} from "./libraries/hooks.js";
export const html = htm.bind(h);
