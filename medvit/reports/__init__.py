"""Figures and pages, as parts for a task to assemble."""
