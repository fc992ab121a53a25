"""Labels are displayed literally."""

import csv

import pandas as pd
from markdown_it import MarkdownIt

from sb3_polyak.experiments.report import draw_band, escape_markdown, format_table, open_panels, read_csv, write_csv

LABELS = ["=1+1", "-x", "@x", "'x", "a|b", "_hidden", "_a_ __b__", "$c_$", "*a* `b` <c> [d](e) &lt; \\", "1e3", "NA"]


def test_labels_are_escaped_in_csv(tmp_path):
    path = tmp_path / "table.csv"
    write_csv(pd.DataFrame({"label": LABELS, "return": -1.5}), path)
    _, *rows = csv.reader(path.read_text().splitlines())
    assert rows[:5] == [[label, "-1.5"] for label in ("'=1+1", "'-x", "'@x", "''x", "a|b")]
    assert read_csv(path, ["label"], [])["label"].tolist() == LABELS


def test_labels_are_escaped_in_markdown():
    table = format_table([{"label": escape_markdown(label), "n": "1"} for label in [*LABELS, "two\nlines"]])
    cells = [token.children for token in MarkdownIt().enable("table").parse(table) if token.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells[2::2]] == [
        [("text", label)] for label in [*LABELS, "two lines"]
    ]
    assert escape_markdown("twin_polyak_pg c=1") == "twin_polyak_pg c=1"


def test_labels_are_literal_in_a_legend(tmp_path):
    with open_panels(tmp_path / "plot.png", ["title"], "x", "y") as [axes]:
        for index, label in enumerate(LABELS):
            draw_band(axes, [0, 1], [0, 1], [0, 0], [1, 1], label, index)
    assert [text.get_text() for text in axes.figure.legends[0].get_texts()] == LABELS
