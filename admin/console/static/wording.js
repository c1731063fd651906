// The API's error messages, which are written for programmers, in the words of a form.
import { words } from "./format.js";

// How the API states a rule that a value breaks, and what follows the field's label instead.
const RULES = [
  [/^Input should be greater than or equal to (.+)/, "must be at least $1"],
  [/^Input should be greater than (.+)/, "must be more than $1"],
  [/^Input should be less than or equal to (.+)/, "must be at most $1"],
  [/^Input should be less than (.+)/, "must be less than $1"],
  [/^Input should be a valid integer.*/, "must be a whole number"],
  [
    /^(Decimal input should be an|Input should be a (valid|finite) (number|decimal)).*/,
    "must be a number",
  ],
  [/^Input should be a valid date.*/, "must be a date"],
  [
    /^(Field required|Input should be a valid string|\w+ should have at least 1 .*)$/,
    "cannot be empty",
  ],
  [/^\w+ should have at most (\d+ \w+).*/, "can have at most $1"],
  [/^Decimal input should have no more than (.+)/, "can have at most $1"],
  [/^String should match pattern.*/, "is not in the form that is expected"],
  [/^Input should be (.+)/, "must be $1"],
  [/^it ((cannot|must) .+)/, "$1"],
];
const ADVICE_FOR_PROGRAMS =
  /: (see )?((GET|POST|PUT|PATCH|DELETE) |`appliance )[^:]*$|: send one as `.*/;
const QUOTED = /(?<=^|[\s(])'([^']*)'(?=$|[\s,.:;)?])/g;

function sentence(text) {
  const plain = text.replace(ADVICE_FOR_PROGRAMS, "").replace(QUOTED, "“$1”");
  // A first word such as adapter_config.json is a name, and keeps its case.
  return plain.replace(/^[a-z](?=[a-z']*[\s,:])/, (c) => c.toUpperCase()).replace(/[^.?!]$/, "$&.");
}

/** `param` is the field at fault. With its `label`, the text is one to stand beside that field. */
export function explain(text, param, label) {
  if (!param || !text.startsWith(`${param}: `)) return sentence(text);
  const reason = text.slice(param.length + 2);
  const subject = label ?? words(param.replace(/\.\d+/g, "").replaceAll(".", " "));
  const rule = RULES.find(([pattern]) => pattern.test(reason));
  if (rule) return sentence(`${subject} ${reason.replace(...rule)}`);
  return sentence(label ? reason : `${subject}: ${reason}`);
}
