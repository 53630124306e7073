"""Scores as people read them."""

from collections.abc import Mapping
from typing import Any

from terminaltables import AsciiTable

_COUNTS = {"TP", "FP", "FN", "IDSW", "Frag", "MT", "ML", "IDTP", "IDFP", "IDFN"}
_COLUMNS = ("AP", "AP50", "AP75", "HOTA", "DetA", "AssA", "MOTA", "IDF1", "FP", "FN", "IDSW")


def as_report(overall: Mapping[str, float], **parts: Mapping[str, Mapping]) -> dict[str, Any]:
    """Ratios in percent and counts as integers: the overall ones, and each kind of part's."""
    report = {name: int(x) if name in _COUNTS else round(100 * x, 3) for name, x in overall.items()}
    return report | {
        kind: {name: as_report(figures) for name, figures in named.items()}
        for kind, named in parts.items()
    }


def as_table(report: Mapping[str, Any]) -> str:
    """A row for each sequence, for each class unless it is the only one, and for all."""
    classes = report["classes"] if len(report["classes"]) > 1 else {}
    columns = [name for name in _COLUMNS if name in report]
    rows = [
        [name, *(row[key] if key in _COUNTS else f"{row[key]:.3f}" for key in columns)]
        for name, row in (*report.get("sequences", {}).items(), *classes.items(), ("all", report))
    ]
    table = AsciiTable([["scores in %", *columns], *rows])
    table.justify_columns = dict.fromkeys(range(1, len(columns) + 1), "right")
    return table.table
