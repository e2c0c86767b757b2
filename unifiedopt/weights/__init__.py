"""Weights and gradients as users hand them over: nestings, models, pairs, sparse rows."""
