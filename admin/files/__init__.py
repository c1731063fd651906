"""Files that tenants upload, and that batches write."""
