import html
import re
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from rollbook.reports.html.side_by_side import read_pair

import rollbook
from tests.toys import record
from tests.tracking import strategies

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def saved(result):
    """The report, after checking that every link leads somewhere in the page."""
    result.save_report("report.html")
    page = Path("report.html").read_text()
    targets = set(re.findall(r' id="([^"]+)"', page))
    links = set(re.findall(r'href="([^"]*)"', page))
    assert {link.removeprefix("#") for link in links} <= targets
    assert " src=" not in page
    return page


def words(page):
    return re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", page, flags=re.DOTALL)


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
    assert saved(rollbook.audit(*runs)).count('class="item"') == sum(map(len, sides))
    assert "side by side" in saved(rollbook.compare(*runs))


def test_a_large_run_holds_a_stated_sample_and_the_sql_for_the_rest(home):
    page = saved(rollbook.audit(record([*spread(600), {"task": "x", "error": "boom"}])))
    held = page.count('class="item"')
    assert 100 <= held < 120
    assert f"holds {held} of the 601 episodes" in page
    assert all(text in page for text in ("seed-0<", "seed-599<", "boom"))
    counted = re.findall(r"(\d+) of ([\d,]+) episodes?\. <a .*?<pre>(.*?)</pre>", page, re.DOTALL)
    assert len(counted) > 10
    for shown, total, sql in counted:
        assert len(rollbook.query(html.unescape(sql))) == int(total)
        assert int(shown) > 0


def test_a_large_comparison_holds_the_tasks_that_changed_most():
    page = saved(rollbook.compare(record(spread(200)), record(spread(200, shift=1))))
    assert "holds 60 of the 200 paired tasks" in page
    assert page.count("+1.0000</span>\n</summary>") >= 20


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


def test_a_task_that_changed_shows_a_pair_that_differs():
    def run(wins):
        return record(
            {"task": "a", "sample": n, "steps": [{"action": n < wins, "reward": n < wins}]}
            for n in range(8)
        )

    assert "The actions first differ here" in saved(rollbook.compare(run(1), run(2)))


def test_a_lost_task_opens_a_pair_that_lost_on_the_deciding_metric(store):
    def samples(wins):
        return [
            {"task": task, "sample": n, "success": n in wins, "total_reward": float(n == 3)}
            for task in "ab"
            for n in range(4)
        ]

    result = rollbook.compare(record(samples({0, 1, 2})), record(samples({0, 2})), metric="success")
    [candidate] = result.candidates
    for task in candidate.tasks:
        assert [one.success for one in read_pair(store, candidate, task).episodes] == [True, False]


def test_steps_that_differ_only_in_their_label_are_not_the_same(store):
    runs = [record([{"task": "t", "steps": [{"action_label": one, "reward": 1}]}]) for one in "ab"]
    [candidate] = rollbook.compare(*runs).candidates
    assert read_pair(store, candidate, candidate.tasks[0]).first_difference == 0


def test_each_runs_tile_opens_its_own_errors_and_a_long_episode_says_that_it_goes_on():
    turns, steps = [{"completion": "x"}] * 50, [{"turn": 0, "reward": 1}] * 50
    runs = [
        record([{"task": "t", "error": "no"}, {"task": "u", "turns": turns, "steps": steps}])
        for _ in "ab"
    ]
    rollbook.audit(*runs).save_report("report.html")
    html = Path("report.html").read_text()
    for run, errored in zip(runs, (1, 3), strict=True):
        assert f'href="#errors-{run.run_id}"' in html
        assert f'id="errors-{run.run_id}" data-members="{errored}"' in html
    assert html.count("The episode goes on") == 2
