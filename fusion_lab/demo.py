"""`rollbook demo`: three scripted policies on the real solver, through the public functions."""

import json
import random
from collections.abc import Iterator

import rollbook

SAMPLES = 50
_GUESSES = (
    ("triangularity_scale", "increase", "medium"),
    ("rotational_transform", "increase", "medium"),
    ("elongation", "decrease", "small"),
)
_QUERY = """\
SELECT CASE WHEN parsed_ok = 0 THEN 'no plan at all'
            WHEN success = 1 THEN 'a plan that worked'
            ELSE 'a plan that failed' END AS answer,
       COUNT(*) AS episodes, AVG(total_reward) AS mean_reward
FROM episodes JOIN turns USING (episode_id, run_id)
WHERE run_id IN ({run_ids})
GROUP BY answer ORDER BY mean_reward DESC"""


def guesser(seed: int, sample: int) -> str:
    """Takes each of three sensible actions with probability 0.5, without reading the prompt."""
    rng = random.Random(f"guesser/{seed}/{sample}")
    moves = [
        {"intent": "run", "parameter": parameter, "direction": direction, "magnitude": magnitude}
        for parameter, direction, magnitude in _GUESSES
        if rng.random() < 0.5
    ]
    return json.dumps([*moves, {"intent": "submit"}])


def rambler(seed: int, sample: int) -> str:
    """The guesser, but half of its completions contain no plan."""
    if random.Random(f"rambler/{seed}/{sample}").random() < 0.5:
        return "Stellarators are fascinating devices, and there is much to consider here."
    return guesser(seed, sample)


def tell_story(home: str | None, mlflow: bool) -> Iterator[tuple[str, str]]:
    """Run the demo, and yield each section's heading and text as soon as it is ready."""
    yield "Evaluating three scripted policies on the stellarator. VMEC++ solves every design.", ""
    runs = {}
    for name, policy in (("guesser", guesser), ("rambler", rambler), ("heuristic", "heuristic")):
        run = runs[name] = rollbook.evaluate(
            "stellarator",
            policy,
            samples=SAMPLES,
            label=f"scripted-{name}",
            home=home,
            mlflow=False,
        )
        yield (
            (
                f"{run.run.label}: {run.metrics['episode_count']} episodes, "
                f"mean reward {_format(run.metrics['mean_total_reward'])}, "
                f"success rate {_format(run.metrics['success_rate'])}"
            ),
            "",
        )

    comparison = rollbook.compare(runs["guesser"], runs["heuristic"])
    yield (
        "Is it really better?  rollbook compare scripted-guesser scripted-heuristic",
        repr(comparison),
    )
    audit = rollbook.audit(runs["guesser"], runs["rambler"])
    yield (
        "Is the right behaviour rewarded?  rollbook audit scripted-guesser scripted-rambler",
        repr(audit),
    )
    query = _QUERY.format(run_ids=", ".join(f"'{run.run_id}'" for run in runs.values()))
    rows = [
        f"{row['answer']:20} {row['episodes']:3} episodes, reward {_format(row['mean_reward'])}"
        for row in rollbook.query(query, home=home)
    ]
    yield "What did the policies do?  rollbook sql", "\n".join([query, "", *rows])

    files = []
    for name, result in (("comparison", comparison), ("audit", audit)):
        files.append(result.home.path / "demo" / f"{name}.html")
        result.save_report(files[-1])
        if mlflow:
            result.publish_report()
    yield "The reports open in any browser:", "\n".join(file.as_uri() for file in files)


def _format(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.2f}"
