"""Each page of the explorer in a real browser, on both databases, against what SQL counts."""

import re
import socket
import threading
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import uvicorn
from playwright.sync_api import expect
from rollbook.explorer.visit import url

import rollbook
from rollbook.explorer.app import create_app
from tests.mlflow_ui import open_page
from tests.test_browser import HOSTILE
from tests.toys import record
from tests.trainings import drifting

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser_page():
    with open_page(1300, 900) as page:
        yield page


@pytest.fixture
def page(browser_page, home):
    """With `open`, which goes to an address of an explorer of this test's store."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(home), log_level="error", lifespan="off"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        page = browser_page
        page.site, page.failures = f"http://127.0.0.1:{listener.getsockname()[1]}", []
        page.open = lambda path, **query: page.goto(page.site + url(path, **query))
        listeners = {
            "pageerror": lambda error: page.failures.append(error),
            "response": lambda answer: answer.status >= 500 and page.failures.append(answer.url),
        }
        for event, hear in listeners.items():
            page.on(event, hear)
        page.set_default_timeout(20_000)
        yield page
        page.goto("about:blank")
        for event, hear in listeners.items():
            page.remove_listener(event, hear)
        server.should_exit = True
        thread.join()
    assert (page.failures, page.outside) == ([], [])


def sql_ids(query, *params):
    return [row["episode_id"] for row in rollbook.query(query, params)]


def ids_where(condition, label="a"):
    return sql_ids(
        f"SELECT episode_id FROM episodes WHERE label = ? AND {condition} ORDER BY 1", label
    )


def listed_ids(page):
    """Of every page of a list."""
    expect(page.locator("#total")).not_to_contain_text(re.compile("so far|Counting"))
    found = []
    while True:
        page.wait_for_load_state()
        found += map(int, page.locator("a.episode").all_inner_texts())
        if not (more := page.locator("a[rel=next]")).count():
            return found
        page.goto(page.site + more.get_attribute("href"))


def follow(page, locator):
    with page.expect_navigation():
        locator.click()


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def episodes(skill):
    """Forty tasks of three samples. Success has the lower reward, since `chatty` pays failures."""
    call = {"id": "c", "function": {"name": "look", "arguments": "{}"}}
    for n in range(120):
        won = (n * 7 + n // 40 * 3 + skill) % 10 < skill
        tool = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "seen"}]
        reply = {"role": "assistant", "content": f"Answer {n}" + " needle" * (n % 9 == 0)}
        yield {
            "task": f"t{n % 40}",
            "sample": n // 40,
            "success": won,
            "terms": {"solved": float(won), "chatty": 2.0 * (not won) + n % 2 / 4},
            "outcomes": {"even": n % 2 == 0},
            "metadata": {"topic": "xy"[n % 40 < 10]},
            "messages": [
                {"role": "user", "content": f"Question {n % 40}"},
                *tool * (n % 5 == 0),
                reply,
            ],
        } | ({"error": "boom"} if n == 7 else {})


def test_every_tile_bar_term_slice_and_finding_opens_all_its_episodes(page):
    record(episodes(4), "a"), record(episodes(7), "b")
    [finding, *_] = rollbook.audit("a").findings
    expected = {
        ".tiles a >> text=success rate": ids_where("success = 1"),
        ".tiles a >> text=errored": ids_where("status = 'error'"),
        ".tiles a >> text=mean reward": ids_where("1 = 1"),
        ".bars a >> nth=-1": ids_where("total_reward = 2.25"),
        ".terms a >> text=solved": ids_where("success = 1"),
        "td a >> text=even_rate": ids_where("episode_id % 2 = 1 AND status <> 'error'"),
        "td a >> text='y'": ids_where("LENGTH(task) = 2"),
        ".finding >> nth=0": sorted(sql_ids(finding.sql)),
    }
    for selector, ids in expected.items():
        page.open("/runs/a", by="topic")
        follow(page, page.locator(selector))
        assert listed_ids(page) == ids != [], selector
    page.open("/runs/a")
    assert sum(map(int, page.locator(".bars [data-count]").all_inner_texts())) == 119


def test_filters_sorting_the_download_and_the_sql_agree(page):
    record(episodes(4), "a"), record(episodes(7), "b")
    with_text = "episode_id IN (SELECT episode_id FROM messages WHERE content LIKE '%needle%')"
    for query, condition in [
        ({"task": "t1"}, "task = 't1'"),
        ({"tool": "look"}, "episode_id IN (SELECT episode_id FROM tool_calls)"),
        ({"from": 1.25, "below": 2.25}, "total_reward >= 1.25 AND total_reward < 2.25"),
        ({"text": "needle", "result": "failed"}, f"success = 0 AND {with_text}"),
    ]:
        page.open("/episodes", run="a", **query)
        shown = page.locator("#selection-sql").text_content()
        assert listed_ids(page) == ids_where(condition) == sql_ids(shown) != []
    page.open("/episodes")
    expect(page.locator("#total")).to_have_text("240 episodes")
    page.open("/episodes", run="a")
    page.keyboard.press("/")
    page.keyboard.type("needle")
    press(page, "Enter")
    follow(page, page.get_by_role("link", name="reward", exact=True))
    by_reward = f"SELECT episode_id FROM episodes WHERE label = 'a' AND {with_text}"
    assert listed_ids(page) == sql_ids(f"{by_reward} ORDER BY total_reward DESC, 1")
    with page.expect_download() as download:
        page.get_by_text("JSONL").click()
    assert len(Path(download.value.path()).read_text().splitlines()) == 14
    page.go_back()
    assert listed_ids(page) == ids_where(with_text)


def test_keys_move_through_a_selection_and_mark(page):
    record(episodes(4), "a")
    page.open("/episodes", run="a", text="needle")
    ids = listed_ids(page)
    follow(page, page.locator("a.episode").first)
    expect(page.locator("mark")).to_have_text("needle")
    expect(page.locator(".tool")).to_contain_text(re.compile("look.*seen", re.DOTALL))
    press(page, "j"), press(page, "j"), press(page, "k")
    page.keyboard.press("m")
    expect(page.locator("#mark")).to_contain_text("Marked")
    assert sql_ids("SELECT episode_id FROM annotations WHERE source = 'person' AND value = 1") == [
        ids[1]
    ]
    page.open("/episodes", annotation="marked")
    assert listed_ids(page) == [ids[1]]
    page.open(f"/episodes/{ids[1]}")
    page.keyboard.press("m")
    expect(page.locator("#mark")).to_have_attribute("aria-pressed", "false")
    press(page, "j")
    expect(page.locator("h1")).to_contain_text(f"Episode {ids[1] + 1}")
    page.open("/episodes", annotation="marked")
    assert listed_ids(page) == []


def test_unmarking_within_the_marked_skips_none(page):
    ids = [at for at, _ in record(episodes(4), "a").numbered_episodes()][:3]
    for at in ids:
        rollbook.annotate("a", name="marked", episode=at, value=True, mlflow=False)
    page.open("/episodes", annotation="marked")
    follow(page, page.locator("a.episode").first)
    page.keyboard.press("m")
    expect(page.locator("#mark")).to_have_attribute("aria-pressed", "false")
    for at in ids[1:]:
        press(page, "j")
        expect(page.locator("h1")).to_contain_text(f"Episode {at} ")


def test_back_gives_a_result_with_its_own_query(page):
    record(episodes(4), "a")
    page.open("/sql", query="SELECT 111")
    page.locator("textarea").fill("SELECT 222")
    follow(page, page.get_by_role("button", name="Run"))
    page.go_back()
    expect(page.locator("td")).to_have_text("111")
    assert page.locator("textarea").input_value() == "SELECT 111"


def test_a_transcript_is_rendered_and_a_models_text_stays_text(page):
    rich = "<think>Hm</think>**Bold** \\(\\frac{1}{2}\\) costs $5 or $6\n```python\nif x: 1\n```\n"
    sly = (
        rich
        + r"[a](http://127.0.0.2:9/) $\href{http://127.0.0.2:9}{x}$ $\text{<img/src=x>}$ "
        + HOSTILE
    )
    turns = [{"prompt": HOSTILE, "completion": sly}]
    odd = {"task": HOSTILE, "turns": turns, "terms": {HOSTILE: 1}, "metadata": {HOSTILE: HOSTILE}}
    runs = [
        record([odd, odd | {"task": "b"}], HOSTILE, env=HOSTILE, tags={HOSTILE: HOSTILE}).run_id
        for _ in "ab"
    ]
    page.open("/episodes/1")
    expect(page.locator(".assistant strong")).to_have_text("Bold")
    expect(page.locator(".assistant")).to_contain_text("costs $5 or $6")
    expect(page.locator(".assistant")).to_contain_text(r"$\href{http://127.0.0.2:9}{x}$")
    assert page.locator("mfrac").count() == page.locator("code .k").count() == 1
    assert page.locator(".reasoning:not([open])").count() == 1
    assert page.locator("article :is(a, img, script, [href], [src])").count() == 0
    press(page, "r")
    assert page.locator(".assistant pre").text_content() == sly
    for path in (
        "/",
        "/leaderboard",
        f"/runs/{runs[0]}",
        "/episodes",
        "/task",
        "/group",
        "/compare",
        "/compare/task",
        "/sql",
    ):
        assert page.open(path, run=runs, task=HOSTILE, query="SELECT * FROM turns").ok, path
        assert page.evaluate("[window.owned, document.images.length]") == [None, 0], path
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, path
        page.set_viewport_size({"width": 1300, "height": 900})


def test_an_episode_of_a_thousand_turns_opens_at_its_match(page):
    pairs = (
        [{"role": "user", "content": "Go"}, {"role": "assistant", "content": f"Move {n}."}]
        for n in range(1000)
    )
    record([{"task": "long", "messages": [one for pair in pairs for one in pair]}])
    page.open("/episodes/1", text="Move 777.")
    expect(page.locator("mark")).to_be_in_viewport()
    follow(page, page.locator(".parts a").nth(9))
    expect(page.locator(".assistant").last).to_contain_text("Move 999.")


def test_a_trainings_points_patterns_groups_and_tasks(page):
    record(drifting(), "drift", kind="train")
    page.open("/runs/drift")
    point = page.locator(".point").nth(3)
    step = int(re.search(r"step (\d+)", point.get_attribute("title"))[1])
    follow(page, point)
    assert listed_ids(page) == ids_where(f"train_step = {step}", "drift")
    follow(page, page.locator("a.episode").first)
    press(page, "g")
    shown = dict(
        zip(
            map(int, page.locator("a.episode").all_inner_texts()),
            map(float, page.locator(".advantage").all_inner_texts()),
            strict=True,
        )
    )
    [first] = rollbook.query(
        "SELECT group_id, task FROM episodes WHERE episode_id = ?", [min(shown)]
    )
    group = rollbook.query(
        "SELECT episode_id, advantage FROM episode_stats JOIN episodes USING (episode_id) "
        "WHERE group_id = ? AND train_step = ?",
        [first["group_id"], step],
    )
    assert shown == {row["episode_id"]: pytest.approx(row["advantage"], abs=1e-3) for row in group}
    follow(page, page.get_by_text("This task's history"))
    assert (
        list(map(int, page.locator("a.episode").all_inner_texts()))
        == ids_where(f"task = '{first['task']}'", "drift")[:200]
    )
    page.open("/runs/drift")
    follow(page, page.locator(".pattern").first)
    assert listed_ids(page) == sorted(rollbook.scan("drift").patterns[0].episode_ids)


def test_ticked_runs_are_compared_and_each_lost_task_shows_a_loss(page):
    record(episodes(7), "a", tags={"k": "v"}), record(episodes(4), "b")
    page.open("/", sort="success", descending=1)
    assert page.locator("td b").all_inner_texts() == ["a", "b"]
    for box in page.locator("td input").all():
        box.check()
    follow(page, page.get_by_text("Compare the ticked"))
    page.locator("[name=metric]").select_option("success")
    follow(page, page.get_by_role("button", name="Compare"))
    expected = rollbook.compare("a", "b", metric="success")
    lost = expected.candidates[0].deciding.losses
    expect(page.locator(".verdict")).to_have_text(expected.headlines[0])
    assert page.locator(".tasks tbody tr").count() == lost
    follow(page, page.locator(".tasks a").first)
    for number in range(lost):
        expect(page.locator(".left h2")).to_contain_text("succeeded")
        expect(page.locator(".right h2")).to_contain_text("failed")
        assert page.locator(".samples a").count() == 6
        if number < lost - 1:
            press(page, "j")
    sample = page.locator(".right .samples a:not(.on)").first
    wanted = sample.get_attribute("title").lower()
    follow(page, sample)
    expect(page.locator(".right a.episode")).to_have_text(wanted)
    page.open("/leaderboard", metric="success", tag="k=v")
    follow(page, page.locator("td a"))
    expect(page.locator("h1")).to_contain_text("a finished")


def test_a_running_run_updates_without_a_reload(page):
    page.open("/")
    expect(page.locator("h1")).to_have_text("No runs yet")
    with rollbook.start_run("live", mlflow=False) as run:
        run.log_episode({"task": "a", "total_reward": 1})
        follow(page, page.get_by_role("link", name="live"))
        page.evaluate("window.kept = 1")
        run.log_episode({"task": "b", "total_reward": 0})
        expect(page.locator(".tiles")).to_contain_text("0.500")
    expect(page.locator("h1")).to_contain_text("finished")
    assert page.evaluate("window.kept") == 1


def test_a_query_only_reads_within_its_limits_and_links_its_episodes(page, monkeypatch):
    monkeypatch.setattr("rollbook.explorer.pages.sql.MAX_SECONDS", 0.5)
    record(episodes(4), "a")
    page.open("/sql", query="SELECT a.episode_id FROM episodes a, episodes b")
    expect(page.locator("#total")).to_contain_text("1,000 rows: the first only")
    follow(page, page.locator("a.episode").first)
    expect(page.locator("h1")).to_contain_text("Episode")
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT COUNT(*) FROM n"
    for query, message in (
        (endless, "stopped after 0.5 s"),
        ("DELETE FROM rb_episodes", "bad SQL"),
    ):
        page.open("/sql", query=query)
        expect(page.locator(".warning")).to_contain_text(message)
    assert len(ids_where("1 = 1")) == 120


def test_other_sites_and_bad_addresses_are_refused(page):
    record(episodes(4), "a")

    def status(path, data=None, **headers):
        try:
            with urlopen(Request(page.site + url(path), data, headers)) as answer:
                return answer.status
        except HTTPError as error:
            return error.code

    assert status("/", Host="elsewhere.example") == 403
    assert [
        status("/episodes/1/mark", b"", **origin)
        for origin in ({}, {"Origin": "http://localhost:1"}, {"Origin": page.site})
    ] == [403, 403, 204]
    bad = (
        "sort=x",
        "page=-1",
        "from=nan",
        "step=x",
        "result=x",
        "run=x",
        "finding=x&run=a",
        "outcome=a=b",
    )
    assert {status(f"/episodes?{query}") for query in bad} == {400}
    assert [
        status(path)
        for path in ("/episodes/999", f"/episodes/{10**30}", "/group", "/compare", "/x")
    ] == [400] * 4 + [404]
    assert sql_ids("SELECT episode_id FROM annotations") == [1]
