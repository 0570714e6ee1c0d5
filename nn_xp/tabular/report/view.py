"""The report that a user sees, as text, as HTML or as a plot."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from textwrap import fill
from typing import TYPE_CHECKING, Any

from .assessment import COVERED, Assessment
from .tables import MOST_SHOWN, Rows, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PLOTTED, _LONGEST_LABEL = 15, 30
_NONE_HELD_OUT = (
    "Too few rows were held out, or partial_fit has changed the model since. A Bayesian fit holds "
    "out none by default."
)
_OF_SCORES = "The model's are those of single networks, corrected for what averaging them gains."
_OF_CLASS_WEIGHTS = " class_weight shifts the probabilities on purpose, and these scores ignore it."
_OF_COVERAGE = "An interval includes its ends, so counts and zeros are covered more often."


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
    _assessment: Assessment | None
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
        return cls(*tables, own, calibrated)

    def __repr__(self) -> str:
        parts = ((title, repr(rows), fill(note, 90)) for title, rows, note in self._sections())
        return "\n\n".join("\n".join(filter(None, each)) for each in parts)

    def to_html(self) -> str:
        """As a part of a page, with no script and nothing to fetch."""
        html = '<div style="font-family: sans-serif">'
        for title, rows, note in self._sections():
            html += f"<h4>{escape(title)}</h4>{rows._repr_html_()}"
            html += f'<p style="font-size: smaller; max-width: 50em">{note}</p>' * bool(note)
        return f"{html}</div>".encode("ascii", "xmlcharrefreplace").decode()  # For any encoding.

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

    def _sections(self) -> Iterator[tuple[str, Rows, str]]:
        """Each one's title, table and note."""
        if own := self._assessment:
            title = f"Scores on {own.rows:,} held-out rows"
            title += ", for new groups" * bool(self.known_group_scores)
            yield title, self.scores, _OF_SCORES + _OF_CLASS_WEIGHTS * own.has_class_weights
            if self.known_group_scores:
                yield "Scores for known groups", self.known_group_scores, ""
            note = (
                f"Observed is the {own.quantile:g} quantile of the targets." if own.quantile else ""
            )
            yield f"Calibration of {self._calibrated}, by single networks", self.calibration, note
            if self.coverage:
                yield "Coverage of the intervals", self.coverage, _OF_COVERAGE
        else:
            yield "There are no scores", Rows(), _NONE_HELD_OUT
        shown, count = self._by_importance()[:MOST_SHOWN], len(self.columns)
        yield "Columns" + f": {len(shown)} of {count:,}" * (count > len(shown)), Rows(shown), ""


def _scores(assessment: Assessment | None) -> Rows:
    if assessment is None:
        return Rows()
    names = ["score", "model", "standard error", "linear model", "constant"]
    rows = zip(assessment.names, assessment.scores.tolist(), strict=True)
    return Rows(dict(zip(names, [name, *own], strict=True)) for name, own in rows)
