"""The report that a user sees, as text, as HTML or as a plot."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from .assessment import COVERED, Assessment
from .tables import MOST_SHOWN, Rows, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PLOTTED, _LONGEST_LABEL = 15, 30
_NONE_HELD_OUT = (
    "There are no scores: too few rows were held out, or partial_fit has changed the model since."
)


@dataclass(frozen=True, repr=False)
class Report:
    """How good a fit is, on the rows that its networks held out.

    It prints as text, and shows as HTML in a notebook. Each table is a list of dicts, which
    `pandas.DataFrame` takes, and is empty where it does not apply.

    Attributes:
        scores: The model's, with their standard errors, beside a linear model's and a constant's.
        known_group_scores: The same for rows of known groups. `scores` are then for new groups.
        calibration: The mean prediction and the mean target, for each tenth of the predictions.
        coverage: For a regressor's central intervals, the share of targets within, and the width.
        columns: How each column was read, and its importance.
    """

    scores: Rows
    known_group_scores: Rows
    calibration: Rows
    coverage: Rows
    columns: Rows
    _rows: int
    _calibrated: str  # What the calibration is of.

    @classmethod
    def of(
        cls,
        own: Assessment | None,
        known: Assessment | None,
        columns: list[dict[str, Any]],
        calibrated: str,
    ) -> "Report":
        calibration, coverage = Rows(), Rows()
        for rows, predicted, observed in own.calibration.tolist() if own else ():
            calibration.append({"rows": int(rows), "predicted": predicted, "observed": observed})
        if own and own.coverage is not None:
            pairs = zip(COVERED, own.coverage.tolist(), strict=True)
            coverage += [{"level": a, "covered": b, "mean width": c} for a, (b, c) in pairs]
        tables = _scores(own), _scores(known), calibration, coverage, Rows(columns)
        return cls(*tables, own.rows if own else 0, calibrated)

    def __repr__(self) -> str:
        return "\n\n".join(f"{title}\n{rows!r}".rstrip() for title, rows in self._sections())

    def to_html(self) -> str:
        """As a part of a page, with no script and nothing to fetch."""
        parts = (
            f"<h4>{escape(title)}</h4>{rows._repr_html_()}" for title, rows in self._sections()
        )
        html = f'<div style="font-family: sans-serif">{"".join(parts)}</div>'
        return html.encode("ascii", "xmlcharrefreplace").decode()  # Whatever the page's encoding.

    def _repr_html_(self) -> str:
        return self.to_html()

    def plot(self) -> "Figure":
        """The importances, the calibration and the coverage. It needs the extra `plot`."""
        from matplotlib import pyplot

        has_importance = "importance" in self.columns[0]
        count = has_importance + bool(self.calibration) + bool(self.coverage)
        figure = pyplot.figure(figsize=(4.2 * max(count, 1), 4), layout="constrained")
        axes = (figure.add_subplot(1, count, place + 1) for place in range(count))
        if has_importance:
            ax, rows = next(axes), self._by_importance()[:_MOST_PLOTTED][::-1]
            ax.barh(range(len(rows)), [100 * row["importance"] for row in rows])
            names = [printable(str(row["column"]))[:_LONGEST_LABEL] for row in rows]
            ax.set_yticks(range(len(rows)), names, parse_math=False)
            ax.set(title="Importance", xlabel="share of the mean |Shapley value|, %")
        curves = [(self.calibration, "Calibration", "predicted", "observed")]
        for rows, title, *labels in *curves, (self.coverage, "Coverage", "level", "covered"):
            if rows:
                ax, (x, y) = next(axes), ([row[label] for row in rows] for label in labels)
                ax.axline((x[0], x[0]), slope=1, color="0.7", linestyle="--")
                ax.plot(x, y, "o-")
                ax.set(title=title, xlabel=labels[0], ylabel=labels[1])
        return figure

    def _by_importance(self) -> list[dict[str, Any]]:
        return sorted(self.columns, key=lambda row: -row.get("importance", 0))

    def _sections(self) -> Iterator[tuple[str, Rows]]:
        of_new = ", for new groups" * bool(self.known_group_scores)
        title = f"Scores on {self._rows:,} held-out rows{of_new}"
        yield title if self.scores else _NONE_HELD_OUT, self.scores
        shown, count = self._by_importance()[:MOST_SHOWN], len(self.columns)
        others = {
            "Scores for known groups": self.known_group_scores,
            f"Calibration of {self._calibrated}": self.calibration,
            "Coverage of the intervals": self.coverage,
            "Columns" + f": {len(shown)} of {count:,}" * (count > len(shown)): Rows(shown),
        }
        yield from ((title, rows) for title, rows in others.items() if rows)


def _scores(assessment: Assessment | None) -> Rows:
    if assessment is None:
        return Rows()
    names = ["score", "model", "standard error", "linear model", "constant"]
    rows = zip(assessment.names, assessment.scores.tolist(), strict=True)
    return Rows(dict(zip(names, [name, *own], strict=True)) for name, own in rows)
