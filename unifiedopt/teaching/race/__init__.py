"""Running, tuning and ranking the entries of a comparison."""
