"""Numbers as people and spreadsheets write them. A column decides together what its commas and points mean."""

import re
from collections import Counter
from collections.abc import Sequence

MAX_MAGNITUDE = 1e30


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping} '’]\d{{3}})+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_BY_DECIMAL = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse_numbers(cells: Sequence[str]) -> list[float | str]:
    """Each cell's value, or why it has none."""
    texts = [" ".join(cell.replace("−", "-").split()) for cell in cells]
    readings = [_readings(text) for text in texts]
    shown = Counter(
        next(iter(each)) for each in readings if len(each) == 1
    )  # by cells that can be read in one way only
    open_cells = sum(len(set(each.values())) > 1 for each in readings)  # one slip must not rescale them all
    values: list[float | str] = []
    for text, each in zip(texts, readings, strict=True):
        if not each or max(map(abs, each.values())) > MAX_MAGNITUDE:
            values.append("is no number. Write only the number, or leave the cell empty")
        elif len(set(each.values())) == 1:
            values.append(next(iter(each.values())))
        elif (len(shown) == 1 and (_mark(text) in shown or shown.total() > open_cells)) or (
            "," not in text and not shown[","]
        ):
            values.append(each[next(iter(shown), ".")])
        else:
            values.append(
                f"may be {each['.']:g} or {each[',']:g}. Write decimals with a point, and no thousands separator"
            )
    return values


def _mark(text: str) -> str:
    return "," if "," in text else "."


def _readings(text: str) -> dict[str, float]:
    """Its value under each decimal mark that fits it."""
    fits = [mark for mark, pattern in _BY_DECIMAL.items() if pattern.fullmatch(text)]
    return {mark: float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")) for mark in fits}
