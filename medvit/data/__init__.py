"""From layouts to cases, and then their checks, splits, plan, cache and sampling."""
