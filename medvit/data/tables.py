"""Reading tables as spreadsheets save them, and writing tables that spreadsheets open safely."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from numbers import Number
from pathlib import Path

from medvit.atomic import atomic_path
from medvit.data.documents import read_text
from medvit.errors import MedvitError, abridge

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50

# Quotes that are already there count too, so that adding one can always be undone.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=@]|\s*[-+](?![0-9.]+\Z))")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_FORCED_TEXT = re.compile(r'="([^"]*)"')


class MissingColumns(MedvitError):
    """The file has no header row with the required columns, so it may be a table of something else."""


class Row(dict[str, str]):
    """Cells by lower-case column name, and the line of the file that they end on."""

    line: int


def read_table(path: Path, required_columns: Sequence[str], optional_columns: Sequence[str] = ()) -> list[Row]:
    """The rows below the header, as stripped text. Required and optional columns must not appear twice."""
    text = read_text(path)
    delimiter, header_line, header = _find_header(path, text, required_columns)
    for name in (*required_columns, *optional_columns):
        if header.count(name) > 1:
            raise MedvitError(f"{path}, line {header_line}: there are two columns named {name}. Rename one.")
    rows = []
    for line, cells in _records(path, text, delimiter, skip_spaces=True):
        cells = [_clean(cell) for cell in cells]
        if line <= header_line or not any(cells) or [_column_name(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise MedvitError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        row = Row((name, cell) for name, cell in zip(header, cells + [""] * len(header), strict=False) if name)
        row.line = line
        rows.append(row)
    return rows


def find_columns(path: Path, name: re.Pattern[str]) -> list[str]:
    """The lower-case column names that match, in a table of which nothing else is known."""
    rows = _possible_headers(path, read_text(path))
    return max(([cell for cell in cells if name.fullmatch(cell)] for _, _, cells in rows), key=len, default=[])


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write a UTF-8 CSV with every key of the rows as a column. No text in it runs as a formula."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_quote, columns))
        writer.writerows([_quote(row.get(name)) for name in columns] for row in rows)


def read_own_table(path: Path) -> list[dict[str, str]]:
    """The text that `write_table` was given, also after a spreadsheet has saved the file again."""
    text = read_text(path)
    first = re.match(rf'\s*(?:"[^"]*"|[^"\r\n{DELIMITERS}])*([{DELIMITERS}])', text)
    delimiter = first[1] if first else ","
    records = [(line, cells) for line, cells in _records(path, text, delimiter, skip_spaces=False) if any(cells)]
    header = [_unquote(name) for name in records[0][1]] if records else []
    rows = []
    for line, cells in records[1:]:
        if any(cells[len(header) :]):
            raise MedvitError(f"{path}, line {line}: {len(cells)} cells under {len(header)} columns.")
        if delimiter != ",":
            cells = [cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
        rows.append({name: _unquote(x) for name, x in zip(header, cells + [""] * len(header), strict=False) if name})
    return rows


def _records(path: Path, text: str, delimiter: str, skip_spaces: bool) -> Iterator[tuple[int, list[str]]]:
    # Without `strict`, one unclosed quote swallows every row below it.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    line = 0
    try:
        for cells in reader:
            line = reader.line_num
            yield line, cells
    except csv.Error as error:
        raise MedvitError(f"{path}, line {line + 1}: {error}. Check the quotes in that row.") from error


def _possible_headers(path: Path, text: str) -> list[tuple[str, int, list[str]]]:
    """The delimiter, line and names of each early row, under each delimiter."""
    candidates = []
    for delimiter in DELIMITERS:
        with suppress(MedvitError):  # A wrong delimiter upsets the quoting.
            for line, cells in islice(_records(path, text, delimiter, skip_spaces=True), MAX_TITLE_ROWS + 1):
                candidates.append((delimiter, line, [_column_name(cell) for cell in cells]))
    return candidates


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The widest early row that has the required columns."""
    candidates = _possible_headers(path, text)
    best = max(candidates, key=lambda c: (len(set(required) & set(c[2])), len(set(c[2]) - {""})), default=(",", 0, []))
    if missing := [name for name in required if name not in best[2]]:
        found = abridge([name[:40] for name in best[2] if name], 12) or "nothing"
        raise MissingColumns(
            f"{path} has no column named {' or '.join(missing)}; its header holds: {found}. "
            f"The header needs {' and '.join(required)}."
        )
    return best


def _clean(cell: str) -> str:
    cell = cell.strip().strip("\u200b\ufeff")
    forced = _FORCED_TEXT.fullmatch(cell)  # ="007" is how exports make Excel keep leading zeros.
    return forced[1] if forced else _unquote(cell)


def _column_name(cell: str) -> str:
    return " ".join(_clean(cell).lower().split())


def _quote(value: object) -> str:
    text = "" if value is None else str(value)
    return f"'{text}" if not isinstance(value, Number) and _FORMULA.match(text) else text


def _unquote(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
