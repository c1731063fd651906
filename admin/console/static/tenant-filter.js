// What to pass as a report's `tenant`.
import { call, path } from "./api.js";

/** A key's own tenant may have a shared one's name, so an operator gives the shared one's id. */
export async function tenantFilter(tenant, may, signal) {
  const isShared = tenant !== "anonymous" && !/^key_[0-9a-f]{16}$/.test(tenant);
  if (!isShared || !may("metrics")) return tenant;
  try {
    return (await call("GET", path`tenants/${tenant}`, { signal })).id;
  } catch (error) {
    if (error.status !== 404) throw error;
    return tenant; // It was deleted, and its usage stays.
  }
}
