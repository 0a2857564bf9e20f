"""Figures, explanations, the HTML report and comparisons of runs."""
