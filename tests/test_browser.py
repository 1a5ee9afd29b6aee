"""What a person does in the MLflow UI and in the reports, in a real browser."""

import re
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

from rollbook.api.maintenance import sync
from rollbook.publish.local import experiment_page
from tests import programs
from tests.mlflow_ui import open_page, running_ui
from tests.toys import record

# The test's page blocks these addresses, and records any attempt on them.
HOSTILE = (
    "</script></pre><script>window.owned=1</script><img src='http://127.0.0.2:9/a' "
    "onerror='window.owned=1'> ```\n![b](http://127.0.0.2:9/b) $x^$ {{7*7}} -->"
)
SIGNS = ["2**10 in __init__.py, 30*5 and 30*2", "- 3x", "1. a", "1. b", "7. \\( &amp; ~~c~~"]

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)


def episodes(skill, text="go"):
    """Ten tasks, on which an unparseable answer gets a higher reward than an honest failure."""
    for task in range(10):
        for sample in range(8):
            parsed, won = sample > 1, sample >= 8 - skill - task % 2
            last = {"win": 5.0} if won else {"miss": -1.0}
            steps = [
                {"turn": 0, "action": "look", "terms": {"cost": -0.1}, "observation": text},
                {"turn": 0, "action": f"{text} {'left' if won else 'right'}", "terms": last},
            ]
            yield {
                "task": f"maze-{task}" if text == "go" else f"{task}{text}",
                "sample": sample,
                "success": won,
                "total_reward": None if parsed else 0.0,
                "turns": [{"prompt": text, "completion": text, "parsed_ok": parsed}],
                "steps": steps if parsed else [],
            }


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    programs.chromium()
    home = tmp_path_factory.mktemp("home")
    for step, skill in ((0, 1), (100, 4)):
        record(episodes(skill), "sft", home, env="maze", checkpoint_step=step)
    farmed = [
        {**episode, "terms": {HOSTILE: float(not episode["success"])}, "total_reward": None}
        for episode in episodes(2, HOSTILE)
    ]
    record([*farmed, {"task": HOSTILE, "error": HOSTILE}], f"odd {HOSTILE}", home)
    diff, large = "\n".join(SIGNS), 12345678901234567890
    call = {"id": "c", "type": "function", "function": {"name": "edit", "arguments": diff}}
    messages = [
        {"role": "assistant", "content": diff, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": diff},
    ]
    steps = [{"action": diff, "observation": {"count": large}}]
    record([{"task": "algebra", "messages": messages, "steps": steps}], "signs", home)
    sync(home)
    with running_ui(home) as link:
        yield link


@pytest.fixture
def page():
    with open_page(1800, 1600) as opened:
        yield opened
        assert opened.outside == []
        assert not any(frame.evaluate("window.owned") for frame in opened.frames)


def list_checkpoints(page, ui):
    page.goto(ui)
    page.get_by_role("gridcell", name=re.compile(r" sft$")).get_by_role("button").click()


def close_trace(page):
    page.get_by_role("button", name="Close trace panel").click()
    expect(page).not_to_have_url(re.compile("selected"))
    page.reload()  # a click while the panel slides away is lost


def open_report(page):
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("report.html", exact=True).click()
    return page.frame_locator("iframe[src^='blob:']")


def test_two_checkpoints_are_found_and_compared(page, ui):
    list_checkpoints(page, ui)
    for name in ("sft@0", "sft@100"):
        page.get_by_role("row").filter(has_text=name).get_by_role("checkbox").first.check()
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_text("Comparing 2 Runs").first).to_be_visible()
    # The table holds only the metrics that are in view. pass@1 is the success rate.
    for name in ("mean_total_reward", "pass_at_1"):
        expect(page.get_by_role("link", name=name, exact=True)).to_be_attached()
    for values in (r"0\.3\s*2\.55", r"0\.188\s*0\.563"):
        expect(page.get_by_role("grid").last).to_contain_text(re.compile(values))


def test_a_run_leads_to_its_traces_its_chart_and_from_a_finding_to_an_episode(page, ui):
    list_checkpoints(page, ui)
    page.get_by_role("link", name="sft@100").click()
    expect(page.get_by_text("unparsed_pays")).to_be_visible()
    expect(page.get_by_role("link", name="mean_total_reward")).to_be_visible()

    page.get_by_role("tab", name="Traces").click()
    page.get_by_role("row").filter(has_text="reward 4.900").get_by_text("maze-").first.click()
    trace = page.get_by_role("dialog").last
    trace.get_by_text('step 1: "go left"').click()
    expect(trace.get_by_role("tabpanel")).to_contain_text("win")
    close_trace(page)

    report = open_report(page)
    report.locator(".finding", has_text="unparsed_pays").click()
    expect(report.locator("#selection-sql")).to_contain_text("SELECT")
    report.locator("a.episode").first.click()
    expect(report.locator("article")).to_contain_text("could not be parsed")
    report.get_by_role("button", name="List").click()
    expect(report.locator("#total")).to_contain_text("This file holds")

    page.get_by_text("reward_by_step.png", exact=True).click()
    figure = page.get_by_role("img", name="reward_by_step.png")
    expect(figure).to_be_visible()
    expect(figure).not_to_have_js_property("naturalWidth", 0)


def test_a_models_text_stays_text_throughout_the_ui(page, ui):
    page.goto(ui)
    page.get_by_role("link", name="odd </script>").click()
    expect(page.get_by_role("listitem").filter(has_text="suspect_term")).to_contain_text("![b](")
    page.get_by_role("tab", name="Traces").click()
    rows = page.get_by_role("row").filter(has_text="</script>")
    errored, completed = rows.filter(has_not_text="reward"), rows.filter(has_text="reward 4.900")
    for row in (errored, completed):
        row.get_by_text("</script>").first.click()
        trace = page.get_by_role("dialog").last
        expect(trace.get_by_role("tabpanel")).to_contain_text("![b](")
        if row is completed:
            for span in ("turn 0", "step 0", "step 1"):
                trace.get_by_text(span).first.click()
                expect(trace.get_by_role("tabpanel")).to_contain_text("![b](")
        close_trace(page)
    expect(open_report(page).locator("h1")).to_contain_text("</script></pre><script>")


def test_a_trace_changes_no_sign_of_a_reply_a_tool_call_or_an_action(page, ui):
    page.goto(ui)
    page.get_by_role("link", name="signs", exact=True).click()
    page.get_by_role("tab", name="Traces").click()
    page.get_by_role("row").get_by_text("algebra").first.click()
    trace = page.get_by_role("dialog").last
    panel = trace.get_by_role("tabpanel")
    spans = {"turn 0": "Tool calls:", "tool edit": "result", "step 0": "12345678901234567890"}
    for span, own_text in spans.items():
        trace.get_by_text(span).first.click()
        expect(panel).to_contain_text(own_text)
        for line in SIGNS:
            assert panel.inner_text().count(line) == (1 if span == "step 0" else 2)


def test_the_table_keeps_its_columns_and_each_run_links_to_the_explorer_and_back(page, ui):
    def expect_columns():
        for name in ("mean_total_reward", "success_rate"):
            expect(page.get_by_role("columnheader").filter(has_text=name).first).to_be_visible()

    page.goto(ui)
    expect_columns()
    page.reload()
    expect_columns()
    page.get_by_role("link", name="odd </script>").click()
    expect(page.get_by_text("traces are a chosen sample")).to_be_visible()
    page.go_back()
    expect_columns()
    page.go_forward()
    with page.expect_popup() as opened:
        link = page.get_by_role("link", name="in the explorer")
        expect(link).to_be_visible()
        box = link.bounding_box()  # the mouse, unlike `click`, would hit a fade that covers it
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.goto(opened.value.url)
    expect(page.locator(".tiles")).to_contain_text("81")
    page.get_by_role("link", name="Open in MLflow").click()
    expect(page.get_by_role("link", name="in the explorer")).to_be_visible()
    page.go_back()
    page.evaluate("localStorage.clear()")  # as for someone who begins in the explorer
    page.get_by_role("link", name="MLflow ↗", exact=True).click()
    expect_columns()
    page.goto(ui + "&compareRunsMode=CHART")
    page.reload()
    expect(page.get_by_text("Training curves").first).to_be_in_viewport()


def test_a_link_to_someone_elses_server_chooses_the_view_itself(page, ui):
    page.add_init_script("localStorage.setItem('rollbook-view-1', 'added')")
    page.goto(urljoin(ui, experiment_page("1", is_remote=True)))
    expect(page.get_by_role("columnheader").filter(has_text="success_rate").first).to_be_visible()
