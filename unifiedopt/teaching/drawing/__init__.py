"""A comparison as a picture, a film or an interactive page."""
