"""A toy framework, and the adapter that makes it a backend of unifiedopt."""
