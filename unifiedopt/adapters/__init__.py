"""What the core asks of a framework, and how the adapter for one is found."""
