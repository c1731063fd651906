// The models that the caller may use, for those who may not list the appliance's.
import { useQuery } from "./hooks.js";

const MAX_OFFERED = 40; // There may be thousands of adapters, which come last.

/** What `useModels` gives, from the caller's own limits. */
export function useOwnModels(isNeeded) {
  const answer = useQuery(isNeeded && "me/limits", { every: 30 });
  const usable = answer.data?.models.slice(0, MAX_OFFERED) ?? [];
  const all = usable.map((model) => ({ ...model, is_stored: true, aliases: [] }));
  // With `areSeveral`, pages name a model of these, and not `default`, which may be denied.
  return { ...answer, all, here: all, areSeveral: all.length > 0 };
}
