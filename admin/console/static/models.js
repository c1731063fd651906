// The appliance's models, and the names that requests may give for them.
import { withQuery } from "./api.js";
import { useHistory, useQuery } from "./hooks.js";

const ALL = 1000; // The longest page, which is more than there may be models.
const ADAPTERS = 20; // There may be thousands, so they are searched.

/** It has no engine, and its next request reads it from disk. */
export const isUnloaded = (model) => model.status === "asleep" && !model.host_bytes;
export const sumOf = (models, field) => models.reduce((sum, model) => sum + model[field], 0);

/**
 * The list of models, kept fresh. `all` is oldest first, and so begins with the default. `here` is
 * those that this appliance serves. Both are empty for a key that may not list models.
 */
export function useModels(may, maxSamples) {
  const mayList = ["metrics", "adapters", "weights"].some(may);
  const answer = useQuery(mayList && `models?limit=${ALL}`, { every: 2 });
  const all = answer.data?.data.toReversed() ?? [];
  const here = all.filter((model) => model.is_stored && model.status !== "elsewhere");
  const history = useHistory(answer.data, maxSamples);
  return { ...answer, all, here, history, areSeveral: here.length > 1 };
}

/** The models, adapters and aliases that the key may list. `base` is the model that serves one. */
export function useModelNames(may, models, search = "") {
  const adapters = useQuery(may("adapters") && withQuery("adapters", { search, limit: ADAPTERS }));
  const aliases = useQuery(may("admin") && `aliases?limit=${ALL}`);
  const stored = models.all.filter((model) => model.is_stored);
  const bases = new Map(stored.map((model) => [model.name, model]));
  const targets = [
    ...stored.map((base) => ({ name: base.name, about: "Model", base })),
    ...(adapters.data?.data ?? []).map(({ name, model }) => ({
      name,
      about: `Adapter of ${model}`,
      base: bases.get(model),
    })),
  ];
  // Only an admin may list the aliases of adapters.
  const known =
    aliases.data?.data ??
    stored.flatMap(({ name, aliases }) => aliases.map((alias) => ({ alias, model: name })));
  const ofAlias = ({ alias, model }) => ({
    name: alias,
    about: `Alias of ${model}`,
    base: targets.find(({ name }) => name === model)?.base,
    isAlias: true,
  });
  return [...targets, ...known.map(ofAlias)];
}
