import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook import InputError, evaluate, load_episodes_jsonl, save_episodes_jsonl
from tests.tracking import strategies

LINES = '{"seed": 1, "note": "é\u2028"}\n{"seed": 2}\n'


def test_a_collider_episode_has_the_collectors_keys():
    [episode] = evaluate(
        "collider", "heuristic", seeds=[3], scenario="light", mlflow=False
    ).episodes()
    save_episodes_jsonl([episode], "new/episodes.jsonl")
    [line] = load_episodes_jsonl("new/episodes.jsonl")

    assert (line["seed"], line["scenario"], line["difficulty"]) == (3, "light", "medium")
    assert (line["truth"], line["discovered"]) == (episode.truth, episode.success)
    assert line["total_reward"] == pytest.approx(sum(step["reward"] for step in line["steps"]))
    assert line["cumulative_reward"] == episode.env_reward
    assert line["terminal_reward"] == episode.terminal_reward
    for name in ("mass", "channel", "spin"):
        assert line[f"correct_{name}"] is episode.outcomes[f"{name}_correct"] is not None
    last = line["steps"][-1]
    assert (last["step"], last["done"], last["parsed_ok"]) == (len(episode.steps) - 1, True, True)
    assert last["prompt"] == episode.turns[-1].prompt
    assert last["completion"] == episode.turns[-1].completion
    assert (last["action"]["action_type"], last["rule_violations"]) == ("submit_claim", [])
    assert last["observation_summary"]["step_index"] == last["step"]


@settings(max_examples=50)
@given(episodes=st.lists(strategies.episodes, max_size=3))
def test_what_is_loaded_saves_to_the_same_file(episodes):
    save_episodes_jsonl(episodes, "first")
    loaded = load_episodes_jsonl("first")
    save_episodes_jsonl(loaded, "second")
    assert repr([line["total_reward"] for line in loaded]) == repr(
        [e.total_reward for e in episodes]
    )
    assert Path("first").read_bytes() == Path("second").read_bytes()


@pytest.mark.parametrize(
    "saved",
    [
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        gzip.compress(LINES.encode()),
        json.dumps([json.loads(line) for line in LINES.split("\n")[:2]], indent=1).encode(),
    ],
    ids=["mark", "windows", "gzip", "list"],
)
def test_an_ordinary_file_reads_like_a_clean_one(saved):
    Path("file").write_bytes(saved)
    assert load_episodes_jsonl("file") == [{"seed": 1, "note": "é\u2028"}, {"seed": 2}]


@pytest.mark.parametrize("line", ['{"seed": ', "7", '{"a":' * 100_000], ids="abc")
def test_a_bad_line_is_named(line):
    Path("file").write_text(LINES + line)
    with pytest.raises(InputError, match="file, line 3"):
        load_episodes_jsonl("file")
