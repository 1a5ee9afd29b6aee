"""sample_trajectories.md: the same tasks before and after, with a model's text kept as text."""

from collections.abc import Iterator

from rollbook.analysis.before_after import BeforeAfter, choose_samples
from rollbook.analysis.training import Training
from rollbook.records.episode import Episode
from rollbook.reports.evidence import words
from rollbook.reports.html.side_by_side import Pair, read_pair
from rollbook.reports.timeline import moves
from rollbook.reports.transcript import pairs
from rollbook.text import backticks, fenced, number, one_line

RULE = (
    "Tasks are ranked by the change in their mean reward, and the two ends and the middle are "
    "shown. Where a task has several episodes, the pair is the one most like its means."
)
_MOST_STEPS, _MOST_TEXT = 200, 2000


def read_samples(training: Training, ends: BeforeAfter) -> list[tuple[str, Pair]]:
    return [
        (title, read_pair(training.store, ends.candidate, task))
        for title, task in choose_samples(ends.candidate)
    ]


def sample_trajectories(training: Training, ends: BeforeAfter) -> bytes:
    blocks = [
        f"# Sample episodes of {_code(training.run.label)}",
        f"The same {words.tasks_played(training)}, before and after. {RULE}",
    ]
    for title, pair in read_samples(training, ends):
        task = pair.task
        blocks += [
            f"## {title}: {_code(task.task)}",
            f"Mean reward goes from {number(task.baseline_mean)} to {number(task.candidate_mean)} "
            f"({number(task.difference, signed=True)}).",
        ]
        sides = zip(("Before", "After"), ends.steps, pair.ids, pair.episodes, strict=True)
        for when, step, episode_id, episode in sides:
            blocks += [f"### {when}: step {step}, episode {episode_id}", *_episode(episode)]
    return ("\n\n".join(blocks) + "\n").encode()


def _episode(episode: Episode) -> Iterator[str]:
    figures = {"reward": episode.total_reward, "success": episode.success, "score": episode.score}
    if episode.env_reward not in (None, episode.total_reward):
        figures["the environment's total"] = episode.env_reward
    facts = [f"- Result: {pairs({k: v for k, v in figures.items() if v is not None})}"]
    if episode.outcomes:
        facts.append(f"- Outcomes: {_code(pairs(episode.outcomes), 600)}")
    if episode.terms:
        facts.append(f"- Terms: {_code(pairs(episode.terms, signed=True), 600)}")
    yield "\n".join(facts)
    if episode.steps:
        yield "\n".join(_steps(episode))
    elif episode.turns:
        for name in ("prompt", "completion"):
            if text := getattr(episode.turns[-1], name):
                yield f"The {name}:\n\n{_fenced(text)}"


def _steps(episode: Episode) -> Iterator[str]:
    yield "| step | action | reward | total |\n|---:|---|---:|---:|"
    for move in list(moves(episode))[:_MOST_STEPS]:
        # A bar would end the cell even in code, and no escape of it is safe after a backslash.
        action = _code(move.action.replace("|", "\N{BROKEN BAR}"))
        paid = (number(value, signed=True) for value in (move.step.reward, move.total))
        yield f"| {move.index} | {action} | {' | '.join(paid)} |"
    if len(episode.steps) > _MOST_STEPS:
        yield f"\nOnly the first {_MOST_STEPS} of {len(episode.steps):,} steps are shown."


def _code(text: str, limit: int = 200) -> str:
    text = one_line(text, limit)
    ticks, space = backticks(text, 1), " " * ("`" in text or not text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _fenced(text: str) -> str:
    return fenced(text[:_MOST_TEXT] + "…" * (len(text) > _MOST_TEXT))
