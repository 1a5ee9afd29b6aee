"""Inspect's scores: those of a sample, and the results that a log states for the run."""

import math
from collections.abc import Iterator
from typing import Any

from rollbook.formats.shared.values import as_object, number_or_none, object_at, objects_at, only

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_MEANS = ("accuracy", "mean")


def grades(scores: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A sample's scores by name, with one for each part of a list or an object."""
    for scorer, score in scores.items():
        given = as_object(score, f"the score {scorer!r}").get("value")
        if isinstance(given, list | dict):
            for part, item in given.items() if isinstance(given, dict) else enumerate(given):
                yield _name(scorer, part), item
        else:
            yield scorer, given


def value(grade: Any) -> float | None:
    """A grade as a number. NaN is how Inspect says that a sample has no score."""
    mapped = _GRADES.get(grade, _WORDS.get(grade.lower())) if isinstance(grade, str) else None
    number = number_or_none(grade) if mapped is None else mapped
    return None if number is None or math.isnan(number) else number


def success(grade: Any) -> bool | None:
    is_verdict = isinstance(grade, bool) or (isinstance(grade, str) and grade in _GRADES)
    return value(grade) == 1 if is_verdict else None


def _name(scorer: Any, part: Any) -> str:
    return str(scorer or part) if part in (None, scorer) or not scorer else f"{scorer}/{part}"


class Results:
    """The results that a log states for the whole run."""

    def __init__(self, header: dict[str, Any]) -> None:
        self._spec, results = object_at(header, "eval"), object_at(header, "results")
        self._named = object_at(results, "headline")
        self._scores = objects_at(results, "scores")
        if only_scorer := object_at(results, "scorer"):  # the earliest logs had a single scorer
            self._scores = [only_scorer | only(results, ["metrics"])]

    @property
    def headline(self) -> str | None:
        """The score that Inspect shows for the run, or its scorer."""
        if self._named:
            return _name(self._named.get("scorer"), self._named.get("score"))
        if self._scores:
            return _name(self._scores[0].get("scorer"), self._scores[0].get("name"))
        scorers = objects_at(self._spec, "scorers")
        return str(scorers[0].get("name")).rpartition("/")[2] if scorers else None

    def means(self) -> Iterator[tuple[str, Any]]:
        """The metrics that Rollbook also computes, under Rollbook's names."""
        for score in self._scores:
            if self._reducer(score) is None:
                for metric in only(object_at(score, "metrics"), _MEANS).values():
                    name = _name(score.get("scorer"), score.get("name"))
                    yield f"mean_{name}", metric.get("value")

    def headline_unless_mean(self) -> str | None:
        """Inspect's headline result in words, if it is not the mean over all samples and epochs."""
        candidates = (
            score
            for score in self._scores
            if _name(score.get("scorer"), score.get("name")) == self.headline
            and self._named.get("reducer") in (None, score.get("reducer"))
        )
        planned = object_at(self._spec, "config").get("epochs_reducer") or [None]
        score = next(candidates, {"reducer": planned[0]})  # a cancelled run may have no results
        metrics, reducer = object_at(score, "metrics"), self._reducer(score)
        metric = self._named.get("metric") or next(iter(metrics), "mean")
        if metric in _MEANS and reducer is None:
            return None
        stated = number_or_none(object_at(metrics, metric).get("value"))
        return ("its score" if stated is None else f"{metric} = {stated:.6g}") + (
            f" after reducing each sample's epochs by {reducer}" if reducer else ""
        )

    def _reducer(self, score: dict[str, Any]) -> Any:
        """None if it makes no difference from the mean."""
        is_single = object_at(self._spec, "config").get("epochs") == 1
        return None if is_single or score.get("reducer") == "mean" else score.get("reducer")
