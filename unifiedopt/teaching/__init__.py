"""Comparisons and explanations of the optimizers, for a lecture or a notebook."""

from unifiedopt.teaching.comparison import compare
from unifiedopt.teaching.explanation import Explanation, explain
from unifiedopt.teaching.outcome import Comparison
from unifiedopt.teaching.problems.catalogue import PROBLEMS
from unifiedopt.teaching.race.entries import Entry

__all__ = ["PROBLEMS", "Comparison", "Entry", "Explanation", "compare", "explain"]
