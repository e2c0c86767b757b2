"""Comparisons and explanations of the optimizers, for a lecture or a notebook."""

from unifiedopt.teaching.catalogue import PROBLEMS
from unifiedopt.teaching.comparison import compare
from unifiedopt.teaching.entries import Entry
from unifiedopt.teaching.explanation import Explanation, explain
from unifiedopt.teaching.outcome import Comparison

__all__ = ["PROBLEMS", "Comparison", "Entry", "Explanation", "compare", "explain"]
