"""sample_trajectories.md: the same tasks before and after training, safely escaped."""

from collections.abc import Iterator

from rollbook.analysis.before_after import choose_samples
from rollbook.records.episode import Episode
from rollbook.reports.evidence import words
from rollbook.reports.timeline import moves
from rollbook.reports.transcript import pairs, result_text
from rollbook.results.comparison import typical_pair
from rollbook.results.training import Training
from rollbook.store.episodes import load_episodes
from rollbook.text import backticks, fenced, number, one_line

RULE = (
    "These are the tasks with the highest, the median and the lowest change in mean reward. "
    "If a task has several episodes, the pair closest to its mean change is shown."
)
_MOST_STEPS, _MOST_TEXT = 200, 2000


def sample_trajectories(training: Training) -> str | None:
    if not ((ends := training.before_after) and ends.candidate.tasks):
        return None
    blocks = [
        f"# Sample episodes of {_code(training.run.label)}",
        f"The same {words.which_tasks(training)}, before and after. {RULE}",
    ]
    for title, task in choose_samples(ends.candidate):
        pair = typical_pair(training.store, ends.candidate.run, ends.candidate.measure, task)
        blocks += [
            f"## {title}: {_code(task.task)}",
            f"Mean reward goes from {number(task.baseline_mean)} to {number(task.candidate_mean)} "
            f"({number(task.difference, signed=True)}).",
        ]
        sides = zip(
            ("Before", "After"), ends.steps, load_episodes(training.store, pair), strict=True
        )
        for when, step, (episode_id, episode) in sides:
            blocks += [f"### {when}: step {step}, episode {episode_id}", *_episode(episode)]
    return "\n\n".join(blocks) + "\n"


def _episode(episode: Episode) -> Iterator[str]:
    facts = [f"- Result: {result_text(episode)}"]
    if episode.env_reward not in (None, episode.total_reward):
        facts.append(f"- The environment's own total: {number(episode.env_reward)}")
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
                cut = "…" if len(text) > _MOST_TEXT else ""
                yield f"The {name}:\n\n{fenced(text[:_MOST_TEXT] + cut)}"


def _steps(episode: Episode) -> Iterator[str]:
    yield "| step | action | reward | total |\n|---:|---|---:|---:|"
    for move in list(moves(episode))[:_MOST_STEPS]:
        # "|" would end the cell even inside code, and cannot be escaped after a backslash.
        action = _code(move.action.replace("|", "\N{BROKEN BAR}"))
        rewards = (number(value, signed=True) for value in (move.step.reward, move.total))
        yield f"| {move.index} | {action} | {' | '.join(rewards)} |"
    if len(episode.steps) > _MOST_STEPS:
        yield f"\nOnly the first {_MOST_STEPS} of {len(episode.steps):,} steps are shown."


def _code(text: str, limit: int = 200) -> str:
    text = one_line(text, limit)
    ticks, space = backticks(text, 1), " " * ("`" in text or not text)
    return f"{ticks}{space}{text}{space}{ticks}"
