"""The rewards and findings that other term weights would give the same episodes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from rollbook.analysis.audit.checks import run_checks
from rollbook.analysis.audit.pairs import DECIMALS, per_cell, ranks
from rollbook.analysis.audit.pool import Pool
from rollbook.analysis.audit.results import Change, Finding, Reweighting
from rollbook.analysis.audit.sums import slack, unexplained
from rollbook.errors import InputError

_LARGEST_WEIGHT = 1e12
_NAMES_SHOWN = 8


def reweight(pool: Pool, weights: Mapping[str, float], findings: Iterable[Finding]) -> Reweighting:
    weights = {name: _checked(pool, name, weight) for name, weight in weights.items()}
    terms = {name: sums * weights.get(name, 1) for name, sums in pool.terms.items()}
    change = np.sum([terms[name] - pool.terms[name] for name in weights], axis=0)
    # The stored reward is the base where it is the terms' sum, so that its rounding breaks no tie.
    gap = unexplained(pool)
    reward = pool.reward - np.where(np.abs(gap) > slack(pool), gap, 0) + change
    is_kept = np.isnan(reward)
    after = replace(
        pool,
        reward=np.where(is_kept, pool.reward, reward),
        terms=terms,
        step_gap=np.zeros_like(reward),
    )
    moved = per_cell(pool.cells, ranks(pool.reward, pool.cells) != ranks(after.reward, after.cells))
    old, new = _findings(findings), _findings(run_checks(after))
    return Reweighting(
        weights=dict(weights),
        mean_reward_before=float(pool.reward.mean()),
        mean_reward_after=float(after.reward.mean()),
        agreement_before=_agreement(pool),
        agreement_after=_agreement(after),
        rankings=int(np.sum(per_cell(pool.cells) > 1)),
        rankings_changed=int(np.sum(moved > 0)),
        episodes_changed=int(np.sum(np.round(after.reward - pool.reward, DECIMALS) != 0)),
        episodes_kept=int(is_kept.sum()),
        findings_gone=tuple(change for key, change in old.items() if key not in new),
        findings_new=tuple(change for key, change in new.items() if key not in old),
    )


def _checked(pool: Pool, name: str, weight: float) -> float:
    if not pool.terms or not pool.ids.size:
        raise InputError(
            "--reweight: these runs have no reward terms to reweight; remove the option"
        )
    if name not in pool.terms:
        nearest = get_close_matches(str(name), list(pool.terms), _NAMES_SHOWN, cutoff=0)
        names = ", ".join(map(repr, nearest)) + (", …" if len(pool.terms) > _NAMES_SHOWN else "")
        raise InputError(f"--reweight: no episode has the term {name!r}; use one of {names}")
    try:
        if abs(float(weight)) <= _LARGEST_WEIGHT:
            return float(weight)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(
        f"--reweight: the weight of {name!r} is {weight!r:.40}; give a number, such as 0 or 0.5"
    )


def _agreement(pool: Pool) -> float | None:
    found = pool.against_better(pool.reward)
    return None if found is None else 1 - found.share


def _findings(results: Iterable[object]) -> dict[tuple[str, str | None], Change]:
    return {
        (result.kind, result.term): Change(result.kind, result.term, result.evidence)
        for result in results
        if isinstance(result, Finding)
    }
