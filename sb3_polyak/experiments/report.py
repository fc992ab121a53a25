"""CSV files, Markdown tables and plots. Each escapes a user's labels, so that they are displayed literally."""

import codecs
import io
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

# Cells with these prefixes get a leading apostrophe. That includes the apostrophe, so that escaping is reversible.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
BLANK = "-"
MISSING_VALUES = ("", BLANK, "n/a", "#n/a", "na", "nan", "none", "null")
# An underscore between two letters or digits is not markup
MARKUP = re.compile(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])")
# Okabe and Ito's colorblind-safe palette, without yellow
COLORS = ["#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000"]
LINE_STYLES = ["-", "--", "-.", ":"]
STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "figure.constrained_layout.hspace": 0.08,
    "font.size": 9.5,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "savefig.bbox": "tight",
    "savefig.dpi": 130,
}
MAX_COLUMNS = 3


def write_csv(frame: pd.DataFrame, path: Path, float_format: str | None = None) -> None:
    """Write a frame without its index."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell

    text_columns = {name: column.map(escape_formula) for name, column in frame.select_dtypes(exclude="number").items()}
    frame.assign(**text_columns).to_csv(path, index=False, float_format=float_format)


def read_csv(path: Path, text_columns: list[str], number_columns: list[str]) -> pd.DataFrame:
    """
    Read a CSV file, which a spreadsheet may have saved with semicolons or tabs, and with decimal commas.

    :param text_columns: These remain text, even a cell such as ``1e3`` or ``NA``.
    :param number_columns: These become numbers, with NaN for ``MISSING_VALUES``. Unlisted columns are dropped.
    """
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content.startswith(codecs.BOM_UTF16) else "utf-8-sig")
        separator = max(",;\t", key=text.partition("\n")[0].count)
        cells = pd.read_csv(io.StringIO(text), sep=separator, dtype=str, keep_default_na=False).fillna("")
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as a CSV file in UTF-8: {error}") from error
    frame = cells.filter(text_columns).map(lambda cell: cell.removeprefix("'"))
    for name, column in cells.filter(number_columns).items():
        frame[name] = pd.to_numeric(column if separator == "," else column.str.replace(",", "."), errors="coerce")
        invalid_cells = column[frame[name].isna() & ~column.str.strip().str.lower().isin(MISSING_VALUES)]
        for index, cell in invalid_cells.items():
            raise ValueError(f"{path}, row {index + 2}: `{name}` must be a number, not {cell!r}.")
    return frame


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax, and join the lines."""
    return MARKUP.sub(r"\\\g<0>", " ".join(text.splitlines()))


def format_table(rows: Iterable[dict[str, str]]) -> str:
    """:param rows: Cells in Markdown, by column. A row that lacks a column has a dash there."""
    rows = list(rows)
    header = list(dict.fromkeys(column for row in rows for column in row))
    lines = [header, ["---"] * len(header), *([row.get(column, BLANK) for column in header] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_number(value: float) -> str:
    """Format with three significant digits, or as an integer from 100 up."""
    return BLANK if pd.isna(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def draw_band(axes: Axes, x: ArrayLike, y: ArrayLike, low: ArrayLike, high: ArrayLike, label: str, index: int) -> None:
    """
    Draw a line, shaded from ``low`` to ``high``.

    :param index: The index in the legend, which gives a series the same style in every panel.
    """
    cycle, color = divmod(index, len(COLORS))
    # As a `label`, text that starts with an underscore would be hidden.
    axes.plot(x, y, gid=label, color=COLORS[color], linestyle=LINE_STYLES[cycle % len(LINE_STYLES)])
    axes.fill_between(x, low, high, color=COLORS[color], alpha=0.15, linewidth=0)


@contextmanager
def open_panels(path: Path, titles: list[str], x_label: str, y_label: str) -> Iterator[list[Axes]]:
    """Open a grid of panels to draw on, then save it with one legend for the lines of :func:`draw_band`."""
    rows = math.ceil(len(titles) / MAX_COLUMNS)
    columns = math.ceil(len(titles) / rows)
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(max(3.8 * columns, 5.5), 2.8 * rows + 0.7), layout="constrained")
        axes = [
            figure.add_subplot(rows, columns, i + 1, title=title, xlabel=x_label, ylabel="" if i % columns else y_label)
            for i, title in enumerate(titles)
        ]
        yield axes
        lines = {label: line for panel in axes for line in panel.lines if (label := line.get_gid())}
        blanks = [""] * len(lines)
        legend = figure.legend(lines.values(), blanks, loc="outside lower center", ncols=min(len(lines), 2 * columns))
        for text, label in zip(legend.get_texts(), lines, strict=True):
            text.set(text=label, parse_math=False)
        figure.savefig(path)
