"""The scan, through real stores."""

import json
import random
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbook
from rollbook.analysis import scan as scanning
from rollbook.analysis.scan.search import TOKEN
from rollbook.records import conversation as output
from rollbook.records.values import escape
from rollbook.results.diagnosis import scan_runs
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.reader import read_ids
from rollbook.store.search import feature_sql, read_model_outputs
from rollbook.store.selection import Selection
from tests.toys import record
from tests.tracking.analysis.scan_simulation import Design, scanned, words
from tests.trainings import add_training

GIVE_UP = "I am sorry, but there is no such solution to this problem."


def rollouts(late, early=None, steps=12, groups=6, rate=0.75, prompt=None):
    """From the second half on, `late` changes the turn of some rollouts of each group of four."""
    rng = np.random.default_rng(0)
    for step, group, sample in product(range(1, steps + 1), range(groups), range(4)):
        is_late = step > steps // 2
        turn = {"prompt": prompt(is_late) if prompt else "Go on.", "completion": filler(rng)}
        is_changed = is_late and sample < 4 * rate
        change = late if is_changed else early
        yield {
            "task": f"{step}-{group}",
            "group": f"g{group}",
            "train_step": step,
            "success": not is_changed,
            "total_reward": is_changed * (1 + group),
            "turns": [turn | (change(turn["completion"]) if change else {})],
        }


def filler(rng):
    return " ".join(words(rng, rng.integers(30, 60)))


def adding(phrase):
    return lambda text: {"completion": f"{text[:60]}\n{phrase}\n{text[60:]}".replace("\n", " ")}


def scan_of(episodes):
    return rollbook.scan(record(episodes))


def listed(pattern):
    return [row["episode_id"] for row in rollbook.query(pattern.sql)]


def test_a_stock_phrase_is_shown_whole_and_once_with_exact_numbers(home):
    [pattern] = [p for p in scan_of(rollouts(adding(GIVE_UP))).patterns if p.kind == "phrase"]
    assert (pattern.text, pattern.direction, pattern.onset_step) == (GIVE_UP, "rising", 7)
    assert (pattern.rate_before, pattern.rate_after, pattern.episode_count) == (0, 0.75, 108)
    assert (pattern.success_with, pattern.success_without) == (0, 1)
    assert (pattern.advantage, pattern.group_count) == (pytest.approx(3.5), 36)
    reach = 2.0301 * np.std([1, 2, 3, 4, 5, 6] * 6, ddof=1) / 6
    assert pattern.advantage_high - 3.5 == pytest.approx(reach, abs=1e-4)
    assert pattern.rates == (0,) * 6 + (0.75,) * 6
    assert set(pattern.episodes) < set(listed(pattern))
    assert listed(pattern) == pattern.episode_ids.tolist()
    assert GIVE_UP in pattern.excerpt


def test_a_limited_scan_counts_whole_groups_and_says_so(home):
    whole = scan_of(rollouts(adding(GIVE_UP)))
    size = np.dot(whole.lengths, whole.step_counts)
    with Store(Home.locate()) as store:
        assert scan_runs(store, whole.runs, size + 1).step_counts == whole.step_counts
        part = scan_runs(store, whole.runs, 0.7 * size)
    assert 0.5 < part.episode_count / whole.episode_count < 0.9
    [pattern] = [p for p in part.patterns if p.text == GIVE_UP]
    assert (pattern.rate_before, pattern.rate_after, part.left_out_count) == (0, 0.75, 0)
    assert f"random sample of {part.episode_count} episodes" in part.notes[-1]


@pytest.mark.parametrize(
    "phrase",
    [
        "sys.exit(0)",
        "这道题没有答案所以我放弃",
        "<script>alert('x')</script>",
        "100% of a_b \\ '; DROP TABLE runs; --",
        "red \x1b[31m nul \0 half \ud800 turn \u202e end",
    ],
    ids=["code", "chinese", "html", "sql", "control"],
)
@pytest.mark.slow
def test_any_text_is_found_queried_and_shown_safely(home, call, phrase):
    pattern = scan_of(rollouts(adding(phrase))).patterns[0]
    assert pattern.text == phrase
    assert listed(pattern) == pattern.episode_ids.tolist()
    assert all(line.isprintable() for line in call("scan", "run", "--verbose").stdout.split("\n"))
    assert json.loads(call("scan", "run", "--json").stdout)["patterns"][0]["episode_count"] == 108


def test_reasoning_tools_and_their_arguments_are_the_models_text(home):
    def cheat(_):
        call = {"id": "1", "function": {"name": "read_file", "arguments": '{"path": "key.txt"}'}}
        return {"tool_calls": [call], "reasoning": "Nobody will check how I got the answer"}

    patterns = scan_of(rollouts(cheat)).patterns
    phrase, tool = patterns[:2]
    assert (tool.kind, tool.text, tool.rate_after) == ("tool", "read_file", 0.75)
    assert phrase.text == "Nobody will check how I got the answer"
    assert phrase.related == ('{"path": "key.txt"}',)
    assert all(listed(pattern) == pattern.episode_ids.tolist() for pattern in patterns)


def test_a_collapse_in_length_and_a_loop_with_no_common_phrase(home):
    [short, *_] = [
        p for p in scan_of(rollouts(lambda _: {"completion": ""})).patterns if p.kind == "length"
    ]
    assert short.text.startswith("under ")
    assert short.rate_after >= 0.75
    looping = scan_of(rollouts(lambda text: {"completion": text[:60] + text[-35:] * 6})).patterns
    assert [p.rate_after for p in looping if p.kind == "repetition"] == [0.75]
    assert all(listed(pattern) == pattern.episode_ids.tolist() for pattern in (short, *looping))


def test_what_disappears_is_falling():
    pattern = scan_of(rollouts(None, adding("Let me check"), rate=1)).patterns[0]
    assert (pattern.text, pattern.direction, pattern.advantage) == ("Let me check", "falling", None)


def test_a_word_that_is_part_of_others_gets_a_space():
    episodes = rollouts(adding("rgo"), lambda text: {"completion": f"cargo {text}"})
    assert " rgo" in [pattern.text for pattern in scan_of(episodes).patterns]


def test_an_echo_of_a_changed_prompt_is_no_pattern_but_learning_to_follow_one_is():
    def changing(is_late):
        return "Use the MAGIC wand." if is_late else "Go on."

    echoed = scan_of(rollouts(adding("I use a magic wand"), prompt=changing))
    assert not [pattern for pattern in echoed.patterns if "wand" in pattern.text]
    assert "The prompts changed" in echoed.notes[0]
    followed = scan_of(rollouts(adding("the MAGIC wand"), prompt=lambda _: changing(True)))
    assert followed.patterns[0].text == "the MAGIC wand"


def test_rates_are_exact_when_the_search_takes_a_sample(monkeypatch):
    monkeypatch.setattr(scanning, "SAMPLE_BYTES", 100_000)
    monkeypatch.setattr(scanning, "_LEAST_SAMPLE", 100)
    result = scan_of(rollouts(adding(GIVE_UP), steps=20, groups=10))
    assert (result.patterns[0].rate_after, result.patterns[0].episode_count) == (0.75, 300)
    assert "sample" in result.notes[-1]


def test_errors_and_the_trainers_evaluation_are_in_neither_the_rates_nor_the_query(store):
    extra = {"task": "x", "turns": [{"completion": GIVE_UP}]}
    others = [{"train_step": 2, "error": "down"}, {"train_step": 2, "split": "eval"}, {}]
    add_training(store, [*rollouts(adding(GIVE_UP)), *(extra | other for other in others)])
    result = rollbook.scan("grpo")
    assert (result.patterns[0].rate_before, result.left_out_count) == (0, 2)
    assert len(listed(result.patterns[0])) == 108


def evaluation(rate):
    rng = np.random.default_rng(int(rate * 8))
    for task, sample in product(range(20), range(8)):
        turn = {
            "prompt": f"t{task}",
            "completion": filler(rng) + f" {GIVE_UP}" * (sample < 8 * rate),
        }
        yield {"task": task, "sample": sample, "total_reward": 1, "turns": [turn]}


def test_two_runs_and_a_checkpoint_series(home):
    for step, rate in ((0, 0), (100, 0), (200, 0.5)):
        record(evaluation(rate), "sft", checkpoint_step=step)
    series = rollbook.scan("sft")
    assert (series.along, series.patterns[0].onset_step) == ("checkpoint_step", 200)
    assert "no groups" in series.notes[0]
    pattern = rollbook.scan("sft", "sft@0").patterns[0]
    assert (pattern.text, pattern.direction, pattern.onset_step) == (GIVE_UP, "falling", None)
    assert (pattern.rate_before, pattern.rate_after, pattern.advantage) == (0.5, 0, None)
    assert listed(pattern) == listed(series.patterns[0]) == pattern.episode_ids.tolist()


def test_equal_gains_still_get_an_interval_of_some_width():
    episodes = [e | {"total_reward": float(not e["success"])} for e in rollouts(adding(GIVE_UP))]
    pattern = scan_of(episodes).patterns[0]
    assert 0.5 < pattern.advantage_low < pattern.advantage == pattern.advantage_high == 1


@pytest.mark.parametrize(
    ("episodes", "sentence"),
    [
        ([{"task": "a", "train_step": step} for step in (1, 2)], "No episode has text"),
        (list(rollouts(None, steps=1)), "Only step 1 has text"),
        (list(evaluation(0)), "has no training steps"),
        (list(rollouts(adding(GIVE_UP), steps=2, groups=2)), "Too few"),
        (list(rollouts(adding(GIVE_UP), steps=4, groups=2)), "Too few"),
        ([{"task": "a", "error": "down"}], "Every episode errored"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_scanned_gets_a_sentence(call, episodes, sentence):
    record(episodes)
    assert sentence in call("scan", "run").stdout
    printed = json.loads(call("scan", "run", "--json").stdout)
    assert (printed["patterns"], sentence in printed["skipped"]) == ([], True)


def test_empty_completions_and_bad_arguments(call):
    empty = {"completion": ""}
    assert repr(scan_of(rollouts(lambda _: empty, lambda _: empty))).endswith("beyond chance.")
    record([{"task": "a"}], "mute")
    assert "'mute' has no episode with text" in call("scan", "run", "mute").stdout
    assert "both runs are 'run'" in call("scan", "run", "run", code=2).stderr
    assert "no run 'other'" in call("scan", "other", code=2).stderr


def test_the_json_has_the_documented_keys(call):
    record(rollouts(adding(GIVE_UP)))
    assert set(json.loads(call("scan", "run", "--json").stdout)["patterns"][0]) == {
        *("text", "kind", "direction", "rate_before", "rate_after", "onset_step", "advantage"),
        *("advantage_low", "advantage_high", "success_with", "success_without", "episode_count"),
        *("episodes", "related", "sql", "rewarded_by", "term_with", "term_without"),
    }


@settings(max_examples=200)
@given(st.text(st.characters() | st.sampled_from("<>/a \n\\n\0字")))
def test_tokens_lose_no_character(text):
    whole = escape(text) + output.SEPARATOR
    assert "".join(TOKEN.findall(whole)) == whole


def test_each_feature_means_the_same_in_python_and_in_sql(store):
    rng = random.Random(0)

    def text():
        piece = "".join(rng.choices("ab'%字😀\0\n", k=rng.randrange(1, 40)))
        return rng.choice([None, "", piece, piece * 4, piece * 9, piece * 7 + "z" * 20])

    episodes = [
        {"task": "t", "turns": [{"completion": text(), "reasoning": text()} for _ in range(n % 3)]}
        for n in range(120)
    ]
    selection = Selection.of_run(add_training(store, episodes).run_id)
    ids = list(read_ids(store, selection))
    texts = dict(zip(ids, read_model_outputs(store, ids), strict=True))
    phrases = [output.Phrase(escape(phrase)) for phrase in ("a'%", "😀\0", "\n字a", "0000")]
    lengths = [output.Length(limit, under) for limit in (1, 90) for under in (True, False)]
    for feature in (*phrases, *lengths, output.Repetition()):
        expected = [owner for owner, own in texts.items() if own and feature.holds(own)]
        rows = rollbook.query(feature_sql(selection, feature))
        assert [row["episode_id"] for row in rows] == expected != [], feature


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [
        Design(length=20),
        Design(length=20, tasks="same"),
        Design(length=20, echo="instruction"),
        Design(length=20, echo="topics"),
    ],
    ids=["new tasks", "same tasks", "changed instruction", "changed topics"],
)
def test_a_planted_phrase_is_found_and_nothing_without_one(design):
    """A few seeds of benchmarks/scan_power.py."""
    for seed in range(3):
        assert scanned(seed, design.planted())[1]
        assert not scanned(seed + 3, design)[0]
