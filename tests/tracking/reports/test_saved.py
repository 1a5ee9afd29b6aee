import html
import re
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import rollbook
from tests.pages import read_list, read_pages
from tests.toys import record
from tests.tracking import strategies

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def saved(result):
    result.save_report("report.html")
    return read_pages("report.html")


def words(pages):
    return html.unescape(re.sub("<[^>]*>", " ", " ".join(pages.values())))


def having(pages, start):
    return [page for address, page in pages.items() if address.startswith(start)]


def spread(count, shift=0):
    return [
        {"seed": n, "success": n % 3 == 0, "steps": [{"terms": {"base": n + shift * (n % 2)}}]}
        for n in range(count)
    ]


@pytest.mark.parametrize(
    "episodes",
    [
        [],
        [{"task": "a", "total_reward": 1}],
        [{"task": "a", "total_reward": n, "success": n > 1} for n in range(4)],
        [{"task": task, "terms": {"t": 0.3}, "score": 1, "success": True} for task in "abc"],
        [{"task": task, "error": "boom"} for task in "ab"],
        [{"task": "other"}],
    ],
    ids=["none", "one episode", "one task", "no variance", "all errors", "no values"],
)
@pytest.mark.slow
def test_thin_data_gives_a_page_without_nonsense(episodes, caplog):
    run, full = record(episodes), record(spread(5))
    for result in (rollbook.audit(run), rollbook.compare(run, run), rollbook.compare(full, run)):
        assert not re.search(r"\b(nan|inf|None|is better|is worse)\b", words(saved(result)))
    assert caplog.text == ""


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])
@given(sides=st.tuples(*[st.lists(strategies.episodes, min_size=1, max_size=3)] * 2))
def test_any_episodes_give_a_page(sides):
    runs = [record(episodes) for episodes in sides]
    assert len(having(saved(rollbook.audit(*runs)), "/episodes/")) == sum(map(len, sides))
    assert " against " in words(saved(rollbook.compare(*runs)))


def test_a_task_whose_id_is_empty_has_its_pages():
    old, new = (
        record([{"task": "", "total_reward": reward}, {"task": "other", "total_reward": 0}])
        for reward in (0, 1)
    )
    assert len(having(saved(rollbook.compare(old, new)), "/compare/task")) >= 1


def test_a_large_run_holds_a_stated_sample_and_the_sql_for_the_rest(home):
    pages = saved(rollbook.audit(record([*spread(600), {"task": "x", "error": "boom"}])))
    assert 60 <= len(having(pages, "/episodes/")) < 80
    assert all(text in words(pages) for text in ("seed-0 ", "seed-599 ", "boom", "No score: 1"))
    lists = having(pages, "/episodes?")
    assert len(lists) > 10
    for held, total, listed in map(read_list, lists):
        assert total == len(listed)
        assert held
        assert held <= listed


def test_a_large_comparison_holds_the_tasks_that_changed_most():
    pages = saved(rollbook.compare(record(spread(200)), record(spread(200, shift=1))))
    assert re.search(r"100 won\s+the first 15", words(pages))
    assert len(having(pages, "/compare/task")) == 30


@pytest.mark.slow
def test_the_commands_write_and_publish_their_reports(cli, monkeypatch):
    record(spread(8), "a")
    record(spread(8, shift=2), "b")
    assert (
        cli("audit", "a", "--reweight", "base=2", "--output", "new/a.html", "--json").stdout[0]
        == "{"
    )
    assert "With base=2" in Path("new/a.html").read_text()
    assert "--output" in cli("compare", "a", "b", "--output", "new/a.html/x", code=2).stderr

    said = cli("compare", "a", "b", "--output", "c.html", "--publish").stderr
    published = list(Path(".rollbook/artifacts").glob("*/artifacts/reports/compare-*.html"))
    assert [path.read_bytes() for path in published] == [Path("c.html").read_bytes()] * 2
    assert published[0].name in said

    monkeypatch.delattr("rollbook.publish.publication.write_episodes")  # MLflow has them already
    path = rollbook.audit("a").publish_report()
    assert len(list(Path(".rollbook/artifacts").glob(f"*/artifacts/{path}"))) == 1


def test_a_lost_task_opens_a_pair_that_lost_on_the_deciding_metric():
    def samples(wins):
        return [
            {"task": task, "sample": n, "success": n in wins, "total_reward": float(n == 3)}
            for task in "ab"
            for n in range(4)
        ]

    result = rollbook.compare(record(samples({0, 1, 2})), record(samples({0, 2})), metric="success")
    pairs = having(saved(result), "/compare/task")
    assert [re.findall("succeeded|failed", page) for page in pairs] == [["succeeded", "failed"]] * 2


@pytest.mark.parametrize(
    "differing",
    [
        lambda text: {"steps": [{"action_label": text, "reward": 1}]},
        lambda text: {"turns": [{"completion": text}], "steps": [{"turn": 0, "reward": 1}]},
    ],
)
def test_two_episodes_are_the_same_only_if_their_replies_and_actions_are(differing):
    a, b, same = (record([{"task": "t"} | differing(text)]) for text in "aba")
    assert "first reply or action that differs" in words(saved(rollbook.compare(a, b)))
    assert "are the same in both" in words(saved(rollbook.compare(a, same)))


def test_each_run_opens_its_own_errors_and_a_report_says_what_it_leaves_out():
    turns = [{"completion": "start" + "x" * 9000 + "end"}] * 50
    runs = [record([{"task": "t", "error": "no"}, {"task": "u", "turns": turns}]) for _ in "ab"]
    pages = saved(rollbook.audit(*runs))
    for run, errored in zip(runs, (1, 3), strict=True):
        assert read_list(pages[f"/episodes?run={run.run_id}&result=errored"])[0] == {errored}
    assert words(pages).count("The episode goes on") == 2
    assert re.search(r"startx+\s\[… 6,008 characters left out …\]\sx+end", words(pages))


def test_a_leaderboard_holds_each_cells_query_and_no_transcript():
    record(spread(5), "a"), record(spread(5, 1), "b")
    pages = saved(rollbook.leaderboard())
    assert [read_list(page)[:2] for page in having(pages, "/episodes")] == [(set(), 5)] * 2
