// Preact, with templates that need no compiler. What is put into one is always text.
import htm from "./libraries/htm.js";
import { h } from "./libraries/preact.js";

export { render } from "./libraries/preact.js";
export { useEffect, useId, useLayoutEffect, useRef, useState } from "./libraries/hooks.js";
export const html = htm.bind(h);
