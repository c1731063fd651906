"""API keys, quotas, and the usage and audit journal. No SQL runs here: admin owns that."""
