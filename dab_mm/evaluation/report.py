"""Scores as people read them."""

from collections.abc import Mapping
from typing import Any

from terminaltables import AsciiTable

from dab_mm.evaluation.joining import Account

_COUNTS = {"TP", "FP", "FN", "IDSW", "Frag", "MT", "ML", "IDTP", "IDFP", "IDFN"}
_COLUMNS = ("AP", "AP50", "AP75", "HOTA", "DetA", "AssA", "MOTA", "IDF1", "FP", "FN", "IDSW")
_DIAGNOSIS_COLUMNS = ("AP", "AP50", "precision", "recall", "threshold")


class Scores(dict[str, Any]):
    """The figures that ``dab-mm eval --json`` prints, in a dict that shows as their table."""

    def __repr__(self) -> str:
        return as_table(self)


def as_report(overall: Mapping[str, float], **parts: Mapping[str, Mapping]) -> dict[str, Any]:
    """Ratios in percent and counts as integers: the overall ones, and each kind of part's."""
    report = {name: _in_its_unit(name, x) for name, x in overall.items()}
    return report | {
        kind: {name: as_report(figures) for name, figures in named.items()}
        for kind, named in parts.items()
    }


def _in_its_unit(name: str, value: float) -> float:
    if name in _COUNTS:
        return int(value)
    return value if name == "threshold" else round(100 * value, 3)


def account_report(account: Account) -> dict[str, Any]:
    """The part of a report that says what its figures leave out."""
    left_out = [
        dict(side=side, boxes=count, of=account.totals[side], cause=cause)
        for (side, cause), count in account.left_out.items()
    ]
    return dict(partial=account.is_partial, left_out=left_out, notes=account.notes)


def remarks(report: Mapping[str, Any]) -> list[str]:
    """`account_report` as sentences."""
    partial = "This score is partial: half or more of one side has no counterpart in the other."
    counts = [
        "{boxes} of {of} boxes in the {side} are {cause}.".format(**entry)
        for entry in report.get("left_out", ())
    ]
    return [*([partial] if report.get("partial") else []), *counts, *report.get("notes", ())]


def as_table(report: Mapping[str, Any]) -> str:
    """A row for each sequence, for each class if there are several, and for all. Then remarks."""
    classes = report["classes"] if len(report["classes"]) > 1 else {}
    wanted = _DIAGNOSIS_COLUMNS if "threshold" in report else _COLUMNS
    columns = [name for name in wanted if name in report]
    overall = "all (partial)" if report.get("partial") else "all"
    rows = [
        [name, *(row[key] if key in _COUNTS else f"{row[key]:.3f}" for key in columns)]
        for name, row in (*report.get("sequences", {}).items(), *classes.items(), (overall, report))
    ]
    table = AsciiTable([["scores in %", *columns], *rows])
    table.justify_columns = dict.fromkeys(range(1, len(columns) + 1), "right")
    return "\n".join([table.table, *remarks(report)])
