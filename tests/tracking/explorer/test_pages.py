"""What a reader does with mouse and keys, in a real browser and on both databases."""

import json
import re
import socket
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import uvicorn
from playwright.sync_api import expect

import rollbook
from rollbook.explorer.app import create_app
from rollbook.reports.pages.markup import shown
from rollbook.reports.pages.request import url
from tests.mlflow_ui import open_page
from tests.pages import read_pages, tricky_texts
from tests.test_browser import HOSTILE
from tests.toys import record
from tests.tracking.scoring.test_annotate import annotate, said
from tests.tracking.scoring.test_judge import reply_of
from tests.trainings import drifting

pytestmark = pytest.mark.slow
PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"


@pytest.fixture(scope="module")
def browser_page():
    with open_page(1300, 900) as page:
        yield page


def open_address(page, path, **query):
    answer = page.goto(page.site + url(path, **query))
    expect(page.locator("[data-pending]")).to_have_count(0, timeout=20_000)
    return answer


@pytest.fixture
def page(browser_page, home):
    """With `open`, which goes to an address of an explorer of this test's store."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(home), log_level="error", lifespan="off"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        page = browser_page
        page.site, page.failures = f"http://127.0.0.1:{listener.getsockname()[1]}", []
        page.open = partial(open_address, page)
        listeners = {
            "pageerror": lambda error: page.failures.append(error),
            "response": lambda answer: answer.status >= 500 and page.failures.append(answer.url),
        }
        for event, hear in listeners.items():
            page.on(event, hear)
        page.set_default_timeout(20_000)
        yield page
        page.evaluate("sessionStorage.clear()")
        page.goto("about:blank")
        page.set_viewport_size({"width": 1300, "height": 900})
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


def click_mark(page, chart, mark, dx=0):
    """With the mouse, at a mark's centre or beside it. Returns the text shown on hover."""
    figure = page.locator("figure").filter(
        has=page.locator("figcaption").get_by_text(chart, exact=True)
    )
    shape = figure.locator("a > *").nth(mark)
    shape.scroll_into_view_if_needed()
    box = shape.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2 + dx, box["y"] + box["height"] / 2)
    text = page.locator(".tip").inner_text()
    with page.expect_navigation():
        page.mouse.down(), page.mouse.up()
    return text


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
        "td a >> text=even_rate": ids_where("episode_id % 2 = 1 AND status <> 'error'"),
        "td a >> text='y'": ids_where("LENGTH(task) = 2"),
        ".finding >> nth=0": sorted(sql_ids(finding.sql)),
    }
    for selector, ids in expected.items():
        page.open("/runs/a", by="topic")
        follow(page, page.locator(selector))
        assert listed_ids(page) == ids != [], selector
    page.open("/runs/a")
    highest = ids_where("total_reward = 2.25")
    assert click_mark(page, "Episodes by reward", -1).startswith(f"{len(highest)} episodes")
    assert listed_ids(page) == highest
    page.go_back()
    assert click_mark(page, "Reward terms", 1).startswith("solved")
    assert listed_ids(page) == ids_where("success = 1")


def test_next_back_and_a_reload_keep_the_order_the_filters_the_folds_and_the_place(page):
    record(episodes(4), "a"), record(episodes(7), "b")
    page.open("/episodes")
    expect(page.locator("#total")).to_have_text("240 episodes")
    page.open("/episodes", run="a")
    page.keyboard.press("/")
    page.keyboard.type("ANSWER 1")
    press(page, "Enter")
    follow(page, page.get_by_role("link", name="reward", exact=True))
    ids = sql_ids(
        "SELECT episode_id FROM episodes WHERE label = 'a' AND episode_id IN (SELECT episode_id "
        "FROM messages WHERE content LIKE 'Answer 1%') ORDER BY total_reward DESC, 1"
    )
    assert listed_ids(page) == ids
    link = page.locator("a.episode").nth(-3)
    link.scroll_into_view_if_needed()
    height = page.evaluate("scrollY")
    follow(page, link)
    expect(page.locator("article mark")).to_have_text("Answer 1")
    page.get_by_text("Metadata").click()
    press(page, "j")
    page.reload()
    expect(page.locator("h1")).to_contain_text(f"Episode {ids[-2]} ")
    expect(page.get_by_text("topic")).to_be_visible()
    page.go_back(), page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("ANSWER 1")
    expect(page.locator("a.episode").nth(-3)).to_be_in_viewport()
    assert page.evaluate("scrollY") == height > 0


def test_a_mark_is_saved_or_says_that_it_is_not_and_unmarking_skips_no_episode(page):
    record(episodes(4), "a")
    page.open("/episodes/1")
    for _ in range(3):
        page.keyboard.press("m")
        expect(page.locator("#mark")).to_contain_text("Marked")
        press(page, "j")
    page.route("**/mark*", lambda route: route.abort(), times=1)
    page.locator("#mark").click()
    expect(page.get_by_role("alert")).to_contain_text("Not saved")
    page.open("/episodes", annotation="marked=yes")
    assert listed_ids(page) == [1, 2, 3]
    follow(page, page.locator("a.episode").first)
    page.keyboard.press("m")
    expect(page.locator("#mark")).to_have_attribute("aria-pressed", "false")
    press(page, "j")
    expect(page.locator("h1")).to_contain_text("Episode 2 ")


@pytest.mark.parametrize("home", ["sqlite"], indirect=True)
def test_back_gives_a_result_with_its_own_query_and_keeps_one_that_was_not_run(page):
    record(episodes(4), "a")
    page.open("/sql", query="SELECT 111")
    page.locator("textarea").fill("SELECT MIN(episode_id) AS episode_id FROM episodes")
    follow(page, page.get_by_role("button", name="Run"))
    page.locator("textarea").fill("SELECT unfinished")
    follow(page, page.locator("a.episode"))
    page.go_back()
    expect(page.locator("textarea")).to_have_value("SELECT unfinished")
    page.go_back()
    expect(page.locator("td")).to_have_text("111")
    expect(page.locator("textarea")).to_have_value("SELECT 111")


READ_REPLIES = """() => [...document.querySelectorAll("article > section")].map((turn) => {
  const formulas = [...turn.querySelectorAll(".formula")].map((one) => {
    const drawn = [one.title, one.textContent];
    one.replaceWith(one.title);
    return drawn;
  });
  const parts = [...turn.querySelectorAll(".reasoning .prose, .assistant .prose")];
  for (const fold of turn.querySelectorAll("details")) fold.open = true;
  return [parts.map((part) => part.innerText).join(""), formulas];
})"""


def assert_signs_survive(page, texts):
    """The page's turns are these texts. A typeset formula has its source's letters and signs."""
    for text, (seen, formulas) in zip(texts, page.evaluate(READ_REPLIES), strict=True):
        assert "".join(seen.split()) == "".join(shown(text).split())
        for source, drawn in formulas:
            signs = re.sub(r"\\(begin|end)\{.*?\}|\\[a-zA-Z]+|\\.|[\s{}^_&$]", "", source)
            assert not Counter(signs) - Counter(drawn.translate({8722: "-", 8727: "*", 8242: "'"}))


@pytest.mark.parametrize("home", ["sqlite"], indirect=True)
def test_the_signs_of_any_text_survive(page):
    texts = tricky_texts(1000)
    record([{"task": "t", "turns": [{"completion": text} for text in texts]}])
    for start in range(0, len(texts), 100):
        page.open("/episodes/1", turn=start)
        assert_signs_survive(page, texts[start : start + 100])


def test_a_models_text_runs_no_script_and_loads_nothing_on_any_page_or_in_a_file(page):
    sly = r"\(\frac{1}{2}\) $$\href{http://127.0.0.2:9}{x}$$ $$\text{<img/src=x>}$$ " + HOSTILE
    images = [
        {"type": "image_url", "image_url": {"url": one}} for one in (PIXEL, "http://127.0.0.2:9")
    ]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": HOSTILE}, *images]},
        {"role": "assistant", "content": "```python\nif x: 1\n```\n" + sly},
    ]
    odd = {"messages": messages, "terms": {HOSTILE: 1}, "metadata": {HOSTILE: HOSTILE}}
    both = [odd | {"task": task, "success": True} for task in (HOSTILE, "b")]
    runs = [record(both, HOSTILE, env=HOSTILE, tags={HOSTILE: HOSTILE}).run_id for _ in "ab"]

    def assert_safe(where):
        sources = page.evaluate("[...document.images].map((image) => image.src)")
        assert (page.evaluate("window.owned"), set(sources) - {PIXEL}) == (None, set()), where
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, where

    page.set_viewport_size({"width": 375, "height": 700})
    paths = "/ /leaderboard /episodes /task /tasks /group /compare /compare/task /sql /episodes/1"
    for path in (f"/runs/{runs[0]}", *paths.split()):
        assert page.open(path, run=runs, task=HOSTILE, query="SELECT * FROM turns").ok, path
        assert_safe(path)
    expect(page.locator("article img")).to_have_js_property("naturalWidth", 1)
    assert page.locator("mfrac").count() == page.locator(".fence .tk").count() == 1
    assert page.locator("article :is(a, script, [href])").count() == 0
    rollbook.audit(*runs).save_report("audit.html")
    rollbook.compare(*runs).save_report("compare.html")
    for name in ("audit.html", "compare.html"):
        for address in read_pages(name):
            page.goto(f"{Path(name).resolve().as_uri()}#{address}")
            assert_safe(address)


@pytest.mark.parametrize("home", ["sqlite"], indirect=True)
def test_a_selection_is_saved_with_its_note_and_sorts_filters_and_goes_back(page):
    record(episodes(4), "a")
    page.open("/episodes", run="a", text="needle")
    ids = listed_ids(page)
    page.get_by_text("Save these as a file").click()
    page.get_by_placeholder("A note").fill(HOSTILE)
    with page.expect_download() as download:
        page.get_by_role("button", name="Save as HTML").click()
    download.value.save_as("sent.html")
    page.goto(Path("sent.html").resolve().as_uri())
    expect(page.locator(".note")).to_have_text(HOSTILE)
    page.get_by_role("button", name="id", exact=True).click()
    links = page.locator("a.episode:visible")
    expect(links).to_have_text(list(map(str, ids[::-1])))
    page.get_by_role("searchbox").fill("look seen")
    expect(links).to_have_text(["91", "46", "1"])
    links.first.click()
    expect(page.locator("article mark")).to_have_text("needle")
    page.keyboard.press("j")
    expect(page.locator("h1")).to_contain_text("Episode 46 ")
    page.go_back(), page.go_back()
    expect(links).to_have_text(["91", "46", "1"])
    links.last.click()
    page.reload()
    expect(page.locator("h1")).to_contain_text("Episode 1 ")


@pytest.mark.parametrize("home", ["sqlite"], indirect=True)
def test_a_long_episode_opens_at_its_match_and_jumps_between_its_failed_calls(page):
    messages = []
    for n in range(300):
        call = {"id": "c", "function": {"name": "run", "arguments": {"command": f"make {n}."}}}
        result = json.dumps({"exit_code": int(n in (3, 40, 250)), "output": "x\n" * 500})
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": result},
        ]
    record([{"task": "long", "messages": messages}])
    page.open("/episodes/1", text="make 177.")
    expect(page.locator("mark")).to_be_in_viewport()
    page.open("/episodes/1")
    for turn in (3, 40, 250, 3):
        page.keyboard.press("f")
        expect(page.locator(f"#turn-{turn}.jumped .failed")).to_be_in_viewport()
    page.locator(".outline").get_by_text("make 299.").click()
    expect(page.locator("#turn-299")).to_be_in_viewport()


def test_a_trainings_points_patterns_and_groups(page):
    record(drifting(steps=60, onset=31), "drift", kind="train")
    page.open("/runs/drift")
    for mark, dx in ((0, 0), (17, 1.5), (18, -1.5), (59, 8)):
        text = click_mark(page, "reward", mark - 60, dx)
        assert text.startswith(f"step {mark + 1}, 24 episodes")
        assert listed_ids(page) == ids_where(f"train_step = {mark + 1}", "drift")
        page.go_back()
    [event, *_] = rollbook.diagnose("drift").problems
    expect(page.locator(".event", has_text=event.kind).first).to_contain_text(event.sentence)
    assert click_mark(page, "reward", 0) == f"step {event.onset_step}: {event.kind}"
    expect(page.locator("#total")).to_have_text(f"{event.episode_count:,} episodes")
    page.go_back()
    follow(page, page.locator(".pattern").first)
    total = len(rollbook.scan("drift").patterns[0].episode_ids)
    expect(page.locator("#total")).to_have_text(f"{total} episodes")
    follow(page, page.locator("a.episode").first)
    press(page, "g")
    assert page.locator(".advantage").count() == 6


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
    expect(page.locator("#lost")).to_contain_text(f"{lost} lost")
    follow(page, page.locator(".lost a").first)
    for _ in range(3):
        expect(page.locator(".left h2")).to_contain_text("succeeded")
        expect(page.locator(".right h2")).to_contain_text("failed")
        assert page.locator(".samples a").count() == 6
        press(page, "j")
    sample = page.locator(".right .samples a:not(.on)").first
    wanted = sample.get_attribute("title").split()[-1]
    follow(page, sample)
    expect(page.locator(".right a.episode")).to_have_text(wanted)
    page.open("/leaderboard", metric="success", tag="k=v")
    follow(page, page.locator("td a"))
    expect(page.locator("h1")).to_contain_text("a finished")


def test_a_running_run_and_its_comparison_update_and_keep_what_is_open(page):
    page.open("/")
    expect(page.locator("h1")).to_have_text("No runs yet")
    with rollbook.start_run("live", mlflow=False) as run:
        run.log_episode({"task": "a", "total_reward": 1})
        follow(page, page.get_by_role("link", name="live"))
        page.get_by_text("What passed").click()
        run.log_episode({"task": "b", "total_reward": 0})
        expect(page.locator(".tiles")).to_contain_text("0.500")
        expect(page.locator("[data-fold=checks]")).to_have_attribute("open", "")
        record([{"task": task, "total_reward": 1} for task in "abc"], "base")
        page.open("/compare", run=["base", "live"])
        expect(page.locator("#unpaired")).to_contain_text("1 unpaired")
        run.log_episode({"task": "c", "total_reward": 0})
    expect(page.locator("#lost")).to_contain_text("2 lost")


def test_labelling_a_sample_takes_one_key_an_episode(page):
    texts = [f"Number {n}. I {'give' if n % 3 else 'go'} <b>up</b>." for n in range(12)]
    record(said(*texts, success=False))
    reply = "A secret reason.\nQUOTE: give <b>up\nANSWER: yes"
    annotate(judge=lambda prompt: reply, question="Did it give up?")
    page.open("/runs/run")
    expect(page.locator(".judged h2")).to_contain_text("the judge's rate")
    follow(page, page.get_by_text("Label a sample"))
    page.get_by_text("Draw 50 episodes").click()
    for count in range(12):
        expect(page.locator("#progress")).to_have_text(f"{count} of 12 labelled")
        shown = page.locator("main").inner_text()
        assert "Did it give up?" in shown
        assert not re.search("secret|reward|failed", shown)
        assert not page.locator("mark").count()
        is_true = "give" in page.locator("article").inner_text()
        page.keyboard.press("y" if is_true != (count == 11) else "n")  # the last is a slip
    expect(page.locator("#progress")).to_have_text("12 of 12 labelled")
    expect(page.locator("#last")).to_contain_text("and the judge yes")
    press(page, "k")
    page.keyboard.press("y" if is_true else "n")
    expect(page.locator("#last")).to_contain_text(f"you said {'yes' if is_true else 'no'}")
    press(page, "j")
    expect(page.locator("#result")).to_contain_text("0.667")
    page.open("/runs/run")
    expect(page.locator(".judged")).to_contain_text(
        re.compile("corrected by 12 labels.*0.667", re.S)
    )

    page.open("/episodes/2")
    expect(page.locator("article mark")).to_have_text("give <b>up")
    annotate(judge=lambda prompt: reply, question="Did it give up?", name="again")
    page.open("/episodes/1")
    expect(page.locator("aside .warning")).to_contain_text("Not found in the transcript")
    expect(page.locator("article mark")).to_have_count(0)


def test_kinds_of_failure_are_shown_with_their_question_and_definitions(page):
    def judge(prompt):
        if "KIND:" in prompt:
            return "KIND: a: It says <b>a</b>."
        return f"So.\nANSWER: {reply_of(prompt)}"

    record(said(*"aaaz"))
    annotate(judge=judge, question="Why so?", choices="auto")
    rollbook.review("run", name="mark", sample=1, mlflow=False)
    page.open("/runs/run")
    shown = page.locator(".judged").inner_text()
    assert "Why so? Answered for 3 episodes; the judge gave no verdict on 1 more." in shown
    assert "a It says <b>a</b>." in shown
    page.open("/review", run="run", name="mark")
    expect(page.locator("main")).to_contain_text("a: It says <b>a</b>.")


def test_each_kind_of_failure_opens_its_episodes_and_has_a_key(page):
    record(said(*"aaab"))
    annotate(
        judge=lambda prompt: f"So.\nANSWER: {reply_of(prompt)}", question="?", choices="b,a,<i>"
    )
    page.open("/runs/run")
    assert page.locator(".judged td a").all_inner_texts() == ["a", "b", "<i>"]
    follow(page, page.locator(".judged td a").first)
    assert listed_ids(page) == [1, 2, 3]
    rollbook.review("run", name="mark", sample=1, mlflow=False)
    page.open("/review", run="run", name="mark")
    page.keyboard.press("3")
    expect(page.locator("#last")).to_contain_text("you said <i>")
