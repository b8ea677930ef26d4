"""The experiment of Li et al. (2010) on any log: tune, evaluate on thinner and thinner data, and report."""

from banditstream.offline.compare.experiment import compare
from banditstream.offline.compare.report import to_csv, to_html
from banditstream.offline.compare.results import Cell, Comparison

__all__ = ["Cell", "Comparison", "compare", "to_csv", "to_html"]
