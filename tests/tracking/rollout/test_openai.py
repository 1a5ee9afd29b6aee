"""`openai:MODEL` against a loopback server that fails on cue."""

import asyncio
import json
import signal
import socket
import subprocess
import threading
import time
from contextlib import nullcontext, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import rollbook
from rollbook.records.message import text_of
from rollbook.records.reasoning import strip_reasoning
from rollbook.rollout.concurrency import default_workers
from rollbook.rollout.policies.openai import LONGEST_PAUSE_S, RETRIES, OpenAIPolicy
from tests.conftest import ROLLBOOK
from tests.toys import Counter
from tests.tracking.rollout.test_datasets import write_lines
from tests.tracking.rollout.test_prompts import picture
from tests.tracking.rollout.test_reasoning import raw_completion

pytestmark = pytest.mark.slow

KEY = "plain-words-that-open-doors"


def answer(content='{"add": 1}', finish="stop", tokens=11, **fields):
    choice = {"message": {"role": "assistant", "content": content, **fields}}
    usage = {"prompt_tokens": tokens, "completion_tokens": 5}
    return 200, {"choices": [choice | {"finish_reason": finish}], "usage": usage}, {}


def failure(status, message="no", headers=(), **fields):
    return status, {"error": {"message": message, **fields}}, dict(headers)


class Handler(BaseHTTPRequestHandler):
    """Gives the scripted replies in turn, and then good ones. It does not list its models."""

    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.times.append(time.monotonic())
        server.authorization = self.headers["Authorization"]
        reply = server.script.pop(0) if server.script else answer()
        if callable(reply):
            reply = reply()
        if reply == "keep alive":
            self.keep_alive()
        if reply == "hang":
            server.finished.wait()
        if reply in ("hang", "drop", "keep alive"):
            return
        status, body, headers = reply
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def keep_alive(self):
        self.send_response(200)
        self.end_headers()
        try:
            while not self.server.finished.wait(0.02):
                self.wfile.write(b"\n")
        except OSError:
            self.server.hung_up.set()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.times = [], [], []
        server.finished, server.hung_up = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between retries, which take no time."""
    taken = []

    async def skip(_, seconds):
        taken.append(seconds)

    monkeypatch.setattr(OpenAIPolicy, "_pause", skip)
    return taken


def evaluate(env=Counter, **options):
    options = {"seeds": 0, "workers": 1, "max_steps": 1} | options
    return rollbook.evaluate(env, "openai:small", mlflow=False, **options)


def first_turn(**options):
    return next(evaluate(**options).episodes()).turns[0]


def everything_stored():
    return b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_a_conversation_is_sent_and_recorded_with_no_key(server):
    result = evaluate(max_steps=5, temperature=0, top_p=0.5, max_tokens=9)
    (episode,) = result.episodes()

    assert episode.success
    sampling = {"temperature": 0, "top_p": 0.5, "max_tokens": 9}
    assert server.requests == [
        {"model": "small", "messages": turn.messages, **sampling} for turn in episode.turns
    ]
    turn = episode.turns[1]
    assert (turn.finish_reason, turn.input_tokens, turn.output_tokens) == ("stop", 11, 5)
    assert result.run.policy == "openai:small"
    assert result.run.params.items() >= {"base_url": server.url, **sampling}.items()


def test_sampling_is_left_to_the_server_unless_given(server):
    evaluate()
    assert server.requests[0].keys() == {"model", "messages"}


@pytest.mark.parametrize(
    ("reply", "completion", "finish"),
    [
        (answer(None), "", "empty"),
        (answer(" \n", None), " \n", "empty"),
        (answer(None, refusal="I will not."), "I will not.", "refusal"),
        (answer([{"type": "refusal", "refusal": "No."}]), "No.", "refusal"),
        (answer("<think>Hm</think>"), "", "empty"),
        (answer("", "content_filter"), "", "content_filter"),
        (failure(400, code="content_filter"), "", "content_filter"),
        (answer('{"ad', "length"), '{"ad', "length"),
        (answer(None, "length", reasoning="Hm"), "", "length"),
    ],
)
def test_an_empty_refused_or_cut_off_reply_is_recorded_as_such(server, reply, completion, finish):
    server.script = [reply]
    turn = first_turn()
    assert (turn.completion, turn.finish_reason, turn.parsed_ok) == (completion, finish, False)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_kept_apart(server, field):
    server.script = [answer(**{field: 'Perhaps {"add": 7}'})]
    turn = first_turn()
    assert (turn.reasoning, turn.completion) == ('Perhaps {"add": 7}', '{"add": 1}')


def test_tokens_that_are_not_counted_are_unknown(server):
    server.script = [(200, {"choices": [{"message": {"content": "hi"}}]}, {})]
    turn = first_turn()
    assert (turn.completion, turn.input_tokens, turn.output_tokens) == ("hi", None, None)


def test_half_a_surrogate_pair_is_kept_and_the_conversation_continues(server):
    server.script = [answer("\ud83d\0")]
    (episode,) = evaluate(max_steps=2).episodes()
    assert [turn.completion for turn in episode.turns] == ["\ud83d\0", '{"add": 1}']


def test_a_busy_server_is_tried_again_after_a_pause(server):
    server.script = [failure(429)]
    assert first_turn().parsed_ok
    assert server.times[1] - server.times[0] > 0.3


@pytest.mark.parametrize(
    "limited",
    [
        failure(429),
        failure(429, headers={"Retry-After": "1"}),
        failure(429, headers={"Retry-After": "soon"}),
        failure(429, "Too many tokens: the input is too long for requested model's quota"),
        failure(200, code=429),
        failure(200, type="rate_limit_error"),
    ],
)
def test_retries_outlast_a_rate_limit_of_one_minute(server, pauses, limited):
    server.script = [lambda: limited if sum(pauses) < 60 else answer()] * 50
    assert first_turn().parsed_ok
    assert 60 <= sum(pauses) < 60 + LONGEST_PAUSE_S
    assert len(server.requests) < 12


def test_a_rate_limit_that_never_ends_costs_one_episode(server, pauses):
    server.script = [failure(429, "slow down")] * 100
    (episode,) = evaluate().episodes()
    assert episode.error == "the model server failed (HTTP 429: slow down)"
    assert 120 <= sum(pauses) / 2 < 120 + LONGEST_PAUSE_S  # it is tried again at the end


@pytest.mark.parametrize("name", ["Retry-After", "retry-after-ms", "a date"])
def test_a_retry_waits_as_long_as_the_server_asks(server, pauses, name):
    value = {"Retry-After": "200", "retry-after-ms": "200000"}.get(name)
    headers = {name: value} if value else {"Retry-After": formatdate(time.time() + 200)}
    server.script = [failure(429, headers=headers)]
    assert first_turn().parsed_ok
    assert pauses == [200 if value else pytest.approx(180, abs=20)]


def test_a_retry_that_would_pass_the_timeout_is_not_waited_for(server, pauses):
    server.script = [failure(429, headers={"Retry-After": "60"})] * 2
    (episode,) = evaluate(timeout=30).episodes()
    assert "(HTTP 429: no), and a retry in 60.0 s would pass the --timeout of 30 s" in episode.error
    assert pauses == []


@pytest.mark.usefixtures("pauses")
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (failure(500, "crashed"), "HTTP 500: crashed"),
        (failure(200, "upstream down", code=502), "error 502 inside HTTP 200: upstream down"),
        ((200, answer()[1] | {"error": "gone"}, {}), "inside HTTP 200: gone"),
        ((200, {"error": None, "choices": [{"error": {"message": "gone"}}]}, {}), "200: gone"),
        ((200, {"object": "error", "message": "engine died"}, {}), "200: engine died"),
        (answer(finish="error"), "the finish reason is 'error'"),
        (answer('{"ad', "abort"), "the finish reason is 'abort'"),
        ((200, b"\n\n\n", {}), "the response is empty"),
        ((200, b'{"choi', {"Content-Length": "100"}), "lost the model server"),
    ],
)
def test_a_servers_fault_is_retried_and_never_scored(server, fault, said):
    server.script = [*[fault] * (2 * RETRIES + 1), answer(), *[fault] * (RETRIES + 1)]
    result = evaluate(seeds="0,1")
    failed, retried = result.episodes()
    assert (failed.status, failed.steps, said in failed.error) == ("error", [], True)
    assert retried.steps[0].action == {"add": 1}
    assert result.metrics["parsed_rate"] == 1


def test_an_error_field_that_is_empty_is_no_error(server):
    server.script = [(200, answer()[1] | {"error": None}, {})]
    assert first_turn().parsed_ok
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "overflow",
    [
        failure(400, "Too long.", code="context_length_exceeded"),
        (400, {"object": "error", "message": "This model's maximum context length is 8"}, {}),
        failure(400, "The input (9 tokens) is longer than the model's context length (8 tokens)."),
        failure(500, "try increasing it", code=500, type="exceed_context_size_error"),
        (422, {"error": "`inputs` tokens + `max_new_tokens` must be <= 8. Given: 9"}, {}),
        failure(400, "prompt is too long: 9 tokens > 8 maximum", type="invalid_request_error"),
        failure(400, "Provider returned error", metadata={"raw": "prompt is too long"}),
        failure(400, "x" * 400 + " maximum context length"),
        failure(400, "model small: maximum context length is 8, and a fallback was not found"),
        failure(200, "This model's maximum context length is 8"),
        (200, {"choices": [{"message": {}, "finish_reason": "model_context_window_exceeded"}]}, {}),
    ],
)
def test_a_context_overflow_is_named_and_not_retried(server, overflow):
    server.script = [overflow]
    failed, passed = evaluate(seeds="0,1").episodes()
    assert (failed.status, failed.error) == ("truncated", None)
    assert failed.turns[0].finish_reason == "context_overflow"
    assert failed.metadata["context_overflow"].startswith("context overflow (")
    assert (passed.status, len(server.requests)) == ("truncated", 2)


@pytest.mark.parametrize(
    ("refusal", "requests"),
    [
        (failure(403, "small requires moderation, and your input was flagged"), 2),
        (failure(200, "flagged", code=403), 2),
        (failure(403, "Forbidden"), 3),
    ],
)
def test_one_moderated_prompt_costs_one_episode(server, refusal, requests):
    server.script = [refusal]
    failed, passed = evaluate(seeds="0,1").episodes()
    assert "refused this prompt" in failed.error
    assert (passed.turns[0].parsed_ok, len(server.requests)) == (True, requests)


def test_a_key_that_may_ask_nothing_stops_the_run(server):
    server.script = [failure(403)] * 50
    with pytest.raises(rollbook.InputError, match="check the permissions"):
        evaluate(seeds="0-49")
    assert [len(request["messages"]) for request in server.requests] == [2, 1]


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": [{"type": "text", "text": 'Not {"add": 7}'}]},
        {"type": "thinking", "thinking": 'Not {"add": 7}', "signature": "abc"},
        {"type": "reasoning", "text": 'Not {"add": 7}'},
    ],
)
def test_content_may_be_a_list_of_parts(server, thought):
    halves = [{"type": "text", "text": text} for text in ('{"add"', ": 1}")]
    server.script = [answer([thought, {"type": "image_url", "image_url": {}}, *halves])]
    turn = first_turn()
    assert (turn.reasoning, turn.completion) == ('Not {"add": 7}', '{"add": 1}')


@pytest.mark.parametrize(
    ("counts", "goal", "evidence"),
    [
        ([2048, 2048, 2048], "Go.", "2,048 input tokens after 2,048 in the turn before"),
        ([4000, 2050, 2100], "Go.", "2,050 input tokens after 4,000 in the turn before"),
        ([2048, 2049, 2050], "word " * 5000, "2,048 input tokens for 5,007 words"),
        ([5100, 5120, 5140], "word " * 5000, None),
        ([300, 320, 340], " " * 5000 + "-" * 5000, None),
        ([None, 0, 0], "word " * 5000, None),
    ],
    ids=range(6),
)
def test_a_truncated_prompt_is_an_overflow(server, caplog, monkeypatch, counts, goal, evidence):
    monkeypatch.setattr(Counter, "goal", goal)
    server.script = [answer(tokens=count) for count in counts]
    [episode] = evaluate(seeds=1, max_steps=3).episodes()
    assert episode.success == (not evidence)
    assert (episode.turns[-1].finish_reason == "context_overflow") == bool(evidence)
    warnings = [message for message in caplog.messages if "truncate" in message]
    assert [evidence in warning for warning in warnings] == ([True] if evidence else [])


@pytest.mark.usefixtures("pauses")
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ([failure(503, "overloaded")] * (RETRIES + 1), "failed (HTTP 503: overloaded)"),
        (["drop"] * (RETRIES + 1), "lost the model server"),
        ([(200, b"<html>Sign in", {})], "not a chat completion: <html>Sign in"),
        ([(200, {"choices": []}, {})], "not a chat completion"),
        ([answer(["a", "list"])], "not a chat completion"),
    ],
)
def test_other_failures_cost_one_episode(server, script, said):
    server.script = [*script, answer(), *script]
    failed, passed = evaluate(seeds="0,1").episodes()
    assert said in failed.error
    assert passed.turns[0].parsed_ok


@pytest.mark.parametrize("stall", ["hang", "keep alive"])
def test_a_time_out_costs_one_episode(server, stall):
    server.script = [stall, answer(), stall]
    failed, passed = evaluate(seeds="0,1", timeout=1).episodes()
    assert "timed out after 1 s: raise --timeout" in failed.error
    assert passed.turns[0].parsed_ok


def test_a_request_that_timed_out_is_hung_up_on_while_the_run_continues(server):
    class Waiting(Counter):
        def result(self):
            return rollbook.Result(success=server.hung_up.wait(30))

    server.script = ["keep alive"] * 2
    (episode,) = evaluate(Waiting, timeout=0.5).episodes()
    assert (episode.status, episode.success) == ("error", True)


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (failure(401), "needs a key: set OPENAI_API_KEY"),
        (failure(402), "check the permissions"),
        (failure(429, code="insufficient_quota"), "check the permissions"),
        (failure(404), "no model 'small'"),
        (failure(400, "Invalid model name passed in"), "no model 'small'"),
        ((400, {"detail": "Server is pinned to 'big'; requested 'small'."}, {}), "no model"),
        (failure(400, code="unsupported_value", param="top_p"), "does not support --top-p"),
    ],
)
def test_what_would_fail_every_episode_stops_the_run(server, reply, said):
    server.script = [reply] * 50
    with pytest.raises(rollbook.InputError, match=said):
        evaluate(seeds="0-49", top_p=0.5)
    assert len(server.requests) == 1


def test_the_token_limit_takes_its_newer_name_where_the_older_is_refused(server):
    server.script = [failure(400, code="unsupported_parameter", param="max_tokens")]
    evaluate(max_tokens=9, max_steps=2)
    assert [request.get("max_completion_tokens") for request in server.requests] == [None, 9, 9]
    assert "max_tokens" not in server.requests[-1]


@pytest.mark.parametrize("listens", [False, True])
def test_a_server_that_never_answers_stops_the_run_before_it_is_recorded(monkeypatch, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/v1")
        with pytest.raises(rollbook.InputError, match=r"no model server answers.*OPENAI_BASE_URL"):
            evaluate(timeout=0.2)
    assert not Path(".rollbook").exists()


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("OPENAI_BASE_URL", "", "set OPENAI_BASE_URL for your own, or OPENAI_API_KEY"),
        ("OPENAI_BASE_URL", "127.0.0.1:1/v1", "is not a valid URL"),
        ("OPENAI_BASE_URL", "http://127.0.0.1:port/v1", "is not a valid URL"),
        ("OPENAI_API_KEY", "two\nlines", "copy it again"),
    ],
)
def test_bad_variables_are_refused_before_there_is_a_client(monkeypatch, name, value, said):
    monkeypatch.setattr("aiohttp.ClientSession", lambda **_: pytest.fail("a client was made"))
    monkeypatch.setenv(name, value)
    with pytest.raises(rollbook.InputError, match=said):
        evaluate()


def test_a_key_that_the_server_repeats_is_not_recorded(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = [answer(KEY, reasoning=KEY), failure(400, "x" * 275 + KEY), (200, [KEY], {})]
    said, *_ = evaluate(seeds="0-2", output_dir="out").episodes()
    assert server.authorization == f"Bearer {KEY}"
    assert said.turns[0].completion == "***"
    assert KEY[:10].encode() not in everything_stored()


def test_a_password_in_the_address_is_not_recorded(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.replace("//", "//me:hunter2@"))
    assert evaluate().run.params["base_url"] == server.url.replace("//", "//me:***@")
    assert b"hunter2" not in everything_stored()


def test_a_wrong_key_is_one_line_that_does_not_quote_it(server, cli):
    server.script = [failure(401, f"Incorrect API key provided: {KEY[:8]}...")] * 3
    arguments = ["--env=tests.toys:Counter", "--policy=openai:small", "--no-mlflow"]
    done = cli("evaluate", *arguments, code=2, OPENAI_API_KEY=KEY)
    assert done.stderr == (
        f"Error: the model server at {server.url} rejected the key: correct OPENAI_API_KEY\n"
    )


@pytest.mark.parametrize(
    "template",
    [
        "<think>{}</think>\n{}",
        "<think>\n{}\n</think>\n\n{}",
        "{}\n</think>\n\n{}",
        " <think> {}</think>{}",
    ],
)
def test_an_action_that_was_only_thought_of_is_not_taken(server, template):
    text = template.format('Perhaps {"add": 7}', '{"add": 1}')
    server.script = [answer(), answer(text)]
    (episode,) = evaluate(seeds=1, max_steps=3).episodes()
    turn = episode.turns[1]
    assert (turn.reasoning, turn.completion) == ('Perhaps {"add": 7}', '{"add": 1}')
    assert episode.success
    assert server.requests[2]["messages"][-2]["content"] == '{"add": 1}'
    assert [raw_completion(episode, index) for index in (0, 1)] == ['{"add": 1}', text]


def test_reasoning_both_in_a_field_and_in_the_text_is_all_kept_and_not_parsed(server):
    text = '<think>{"add": 7}</think>{"add": 1}'
    server.script = [answer(text, reasoning="Hm")]
    (episode,) = evaluate().episodes()
    assert (episode.turns[0].reasoning, episode.turns[0].completion) == ("Hm", text)
    assert episode.steps[0].action == {"add": 1}


@pytest.mark.parametrize("cut_off_first", [False, True])
def test_a_cut_off_reply_is_reasoning_once_the_template_is_known_to_open_it(server, cut_off_first):
    cut_off = answer('Perhaps {"add": 7}, or', "length")
    whole = answer('Hm</think>{"add": 1}')
    server.script = [cut_off, whole] if cut_off_first else [whole, cut_off]
    *_, last = evaluate(seeds=range(1 if cut_off_first else 2)).episodes()
    turn = last.turns[0]
    assert (turn.reasoning, turn.completion) == ('Perhaps {"add": 7}, or', "")
    assert (turn.parsed_ok, turn.finish_reason, len(server.requests)) == (False, "length", 2)


@pytest.mark.parametrize(
    ("key", "stored"), [("anything", "anything"), ("12345678", "***"), (KEY, "***")]
)
def test_the_key_never_changes_what_is_parsed_or_sent(server, monkeypatch, key, stored):
    class Guess(Counter):
        def step(self, action):
            return rollbook.Transition(f"You said {action['say']}", float(action["say"] == key))

    monkeypatch.setenv("OPENAI_API_KEY", key)
    text = json.dumps({"say": key})
    server.script = [answer(text, tokens=112345678 + turn) for turn in (0, 1)]
    (episode,) = evaluate(Guess, max_steps=2).episodes()
    assert (episode.total_reward, episode.turns[0].input_tokens) == (2, 112345678)
    assert server.requests[1]["messages"][-2]["content"] == text
    assert episode.steps[1].action == {"say": stored}
    assert episode.turns[1].prompt.count(stored) == 2


def test_resuming_on_another_host_needs_proof_of_the_same_weights(server, monkeypatch):
    server.script = [failure(400)]
    run = evaluate()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.replace("127.0.0.1", "localhost"))
    with pytest.raises(rollbook.InputError, match=r"base_url was.*--allow-changes"):
        rollbook.resume(run, retry_errors=True, mlflow=False)
    assert len(server.requests) == 1


def test_a_run_resumes_on_a_server_that_has_moved_but_not_on_other_weights(server, monkeypatch):
    listed = [{"id": "other", "root": "/other"}, {"id": "small", "root": "/step-1"}]

    def list_models(handler):
        handler.send_response(200)
        handler.end_headers()
        handler.wfile.write(json.dumps({"data": listed}).encode())

    monkeypatch.setattr(Handler, "do_GET", list_models, raising=False)
    server.script = [failure(400)]
    run = evaluate()
    listed[1]["root"] = "/step-2"
    with pytest.raises(rollbook.InputError, match=r"weights.*--allow-changes"):
        rollbook.resume(run, retry_errors=True, mlflow=False)
    listed[1]["root"] = "/step-1"
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.replace("127.0.0.1", "localhost"))
    assert rollbook.resume(run, retry_errors=True, mlflow=False).run.status == "finished"


def rows_of(count=1, prompt="Q", **columns):
    return [{"id": n, "prompt": prompt, "answer": "7", **columns} for n in range(count)]


def on_dataset(rows, reward="exact", **options):
    options = {"policy": "openai:small", "reward": reward, "mlflow": False} | options
    return rollbook.evaluate(dataset=rows, **options)


def test_any_field_is_sent_and_recorded_and_the_server_can_be_named(server, call, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    fields = {"stop": ["\n"], "top_k": 5, "seed": 7, "chat_template_kwargs": {"think": False}}
    server.script = [answer(reasoning="Hm"), failure(400), answer(reasoning="Hm")]
    call(
        *("evaluate", "--env=tests.toys:Counter", "--policy=openai:small", "--seeds=0"),
        *("--samples=2", "--max-steps=1", "--workers=1", "--no-mlflow", "--base-url", server.url),
        *(f"--sampling={name}={json.dumps(value)}" for name, value in fields.items()),
        *("--sampling=reasoning_effort=low", "--sampling=temperature=0.5"),
        code=1,
    )
    params = rollbook.resume("model", retry_errors=True, mlflow=False).run.params
    fields["reasoning_effort"] = "low"
    assert (params["sampling"], params["temperature"], params["base_url"]) == (
        fields,
        0.5,
        server.url,
    )
    assert [
        {k: v for k, v in request.items() if k not in ("model", "messages")}
        for request in server.requests
    ] == [fields | {"temperature": 0.5, "seed": seed} for seed in (7, 8, 8)]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"sampling": {"n": 4}}, "use --samples"),
        ({"sampling": {"stop": 5}}, "give text or a list"),
        ({"sampling": {"top_p": 7}}, "--top-p is 7"),
        ({"sampling": {"top_p": 0.1}, "top_p": 0.2}, "give either"),
        ({"sampling": {"api_key": KEY}}, "looks like a secret"),
        ({"sampling": {"top_k": 3}}, "does not support --sampling top_k"),
        ({"sampling": {"top_k": 3}, "policy": lambda messages: ""}, "no argument 'top_k'"),
        ({"base_url": "localhost"}, "--base-url is not a valid URL"),
        ({"base_url": "http://127.0.0.1:1", "policy": lambda messages: ""}, "--base-url is for"),
    ],
)
def test_a_setting_that_would_not_be_applied_is_refused(server, options, said):
    server.script = [failure(400, "Unrecognized request argument supplied: top_k")]
    with pytest.raises(rollbook.InputError, match=said):
        on_dataset(rows_of(), **options)


CALL = {"id": "c", "type": "function", "function": {"name": "seven", "arguments": "{}"}}


def seven() -> int:
    return 7


@pytest.mark.parametrize(
    "fields",
    [
        {"content": None, "reasoning_content": "Hm"},
        {"content": None, "reasoning_content": ""},
        {"content": None, "reasoning": "Hm", "reasoning_details": [{"data": "signed"}]},
        {"content": "<think>Hm</think>"},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]},
    ],
)
def test_reasoning_goes_back_within_a_tool_loop_as_it_came(server, fields):
    server.script = [answer(tool_calls=[CALL], **fields), answer("7")]
    [episode] = on_dataset(rows_of(), tools=seven).episodes()
    assert server.requests[1]["messages"][1] == {
        "role": "assistant",
        "tool_calls": [CALL],
        **fields,
    }
    assert (episode.success, len(episode.messages)) == (True, 4)


def test_reasoning_stays_out_where_the_server_refuses_it(server):
    refusal = failure(400, "property 'reasoning' is unsupported")
    server.script = [answer(None, tool_calls=[CALL], reasoning="Hm"), refusal, answer("7")]
    assert on_dataset(rows_of(), tools=seven).metrics["success_rate"] == 1
    assert "reasoning" not in server.requests[2]["messages"][1]


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ([answer("7", "length"), answer("Hm</think>OK")], 0),
        ([answer("7", "length"), answer("OK")], 1),
        ([answer("7", "length"), answer("OK OK", "length")], 1),
        ([answer("[THINK]7", "length"), answer("OK")], 0),
        ([answer("[THINK]6[/THINK]7")], 1),
        ([answer("<|channel|>analysis<|message|>7", "length")], 0),
        (
            [
                answer(
                    "<|channel|>analysis<|message|>6<|end|><|start|>assistant<|channel|>final<|message|>7"
                )
            ],
            1,
        ),
        ([answer(None, "length", reasoning_content="7")], 0),
    ],
)
def test_reasoning_that_was_cut_off_is_never_the_answer(server, script, reward):
    server.script = list(script)
    rewards = ["exact", lambda completion: strip_reasoning(completion).endswith("7")]
    assert on_dataset(rows_of(), rewards).metrics["mean_total_reward"] == 2 * reward


@pytest.mark.parametrize(("total", "counted"), [(331, 319), (14, 2), (None, 2)])
def test_reasoning_tokens_count_once(server, total, counted):
    usage = {"prompt_tokens": 12, "completion_tokens": 2, "total_tokens": total}
    server.script = [(200, answer()[1] | {"usage": usage}, {})]
    assert first_turn().output_tokens == counted


PREFILLED = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It is "}]


@pytest.mark.parametrize("kind", ["vllm", "mistral", "llama.cpp", "ignores"])
def test_a_prefill_is_continued_in_the_servers_way_or_refused(server, kind):
    def reply():
        request = server.requests[-1]
        last, is_asked = request["messages"][-1], request.get("continue_final_message")
        if last["role"] == "user":
            return answer(tokens=10)
        if kind == "mistral" and not last.get("prefix"):
            return failure(422, "Extra inputs are not permitted")
        if kind == "ignores" or (kind == "vllm" and not is_asked):
            return answer("Hello.", tokens=19)
        if kind == "vllm":  # whose template adds an empty block of reasoning
            return answer("7", tokens=15)
        return answer(last["content"] + "7", tokens=11)

    server.script = [reply] * 20
    if kind == "ignores":
        with pytest.raises(rollbook.InputError, match="does not continue"):
            on_dataset(rows_of(prompt=PREFILLED))
    else:
        assert on_dataset(rows_of(prompt=PREFILLED)).metrics["success_rate"] == 1


@pytest.mark.parametrize("kind", ["sees", "drops", "refuses"])
def test_a_server_that_does_not_take_images_is_refused(server, kind):
    def reply():
        parts = server.requests[-1]["messages"][0]["content"]
        if kind == "refuses":
            return failure(500, "image input is not supported")
        is_seen = kind == "sees" and "image_url" in str(parts)
        return answer("7" if is_seen else "?", tokens=len(text_of(parts).removeprefix("[image]\n")))

    server.script, rows = [reply] * 9, rows_of(image=picture("red"))
    if kind == "sees":
        assert on_dataset(rows).metrics["success_rate"] == 1
    else:
        with pytest.raises(rollbook.InputError, match="serve a vision model"):
            on_dataset(rows)


@pytest.mark.parametrize(
    ("counts", "is_refused"), [([9, 9, 99], True), ([50, 9], False), ([9] * 3, False)]
)
def test_a_server_that_drops_the_tools_is_refused(server, counts, is_refused):
    server.script = [answer("7", tokens=count) for count in counts]
    with pytest.raises(rollbook.InputError, match="its tools") if is_refused else nullcontext():
        assert on_dataset(rows_of(3), tools=seven, workers=1).metrics["episode_count"] == 3
    assert len(server.requests) == len(counts) + (0 if is_refused else 2)


class Gauge:
    """Counts the calls in progress."""

    def __init__(self):
        self.now, self.most, self._lock = 0, 0, threading.Lock()

    def wait(self, seconds):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)
        time.sleep(seconds)
        with self._lock:
            self.now -= 1


def test_calls_adapt_to_the_server_and_tools_keep_their_default(server):
    calls, tools = Gauge(), Gauge()

    def seven() -> int:
        tools.wait(0.002)
        return 7

    def reply():
        calls.wait(0.25)
        return answer(None, tool_calls=[CALL])

    server.script = [reply] * 300
    result = on_dataset(rows_of(150), tools=seven, max_turns=2)
    assert rollbook.query("SELECT count(*) AS n FROM tool_calls") == [{"n": 300}]
    assert calls.most > 16
    assert tools.most <= default_workers()
    assert "workers" not in result.run.params


def test_a_server_that_answers_one_at_a_time_gets_no_time_out(server):
    turn = threading.Lock()

    def reply():
        with turn:
            time.sleep(0.1)
        return answer("7")

    server.script = [reply] * 100
    assert on_dataset(rows_of(20), timeout=0.6).metrics["success_rate"] == 1
    assert len(server.requests) == 20


def test_a_request_that_hangs_still_times_out_while_the_calls_adapt(server):
    server.script = ["hang", "hang"]
    [episode] = on_dataset(rows_of(), timeout=0.2).episodes()
    assert "timed out after 0.2 s" in episode.error


def test_a_judge_adapts_too_and_works_within_a_running_event_loop(server):
    async def cell():
        run, calls = on_dataset(rows_of(100), policy=lambda messages: "7"), Gauge()
        server.script = [lambda: calls.wait(0.25) or answer("ANSWER: yes")] * 100
        options = {"judge": "openai:small", "question": "Right?", "mlflow": False}
        return rollbook.annotate(run, name="right", **options).counts.new_count, calls.most > 8

    assert asyncio.run(cell()) == (100, True)


def test_ctrl_c_ends_at_once_and_keeps_what_was_answered(server):
    server.script = [answer("7")] * 3 + ["hang"] * 50
    task = ["--dataset", write_lines("d.jsonl", rows_of(30)), "--reward=exact"]
    command = [ROLLBOOK, "evaluate", *task, "--policy=openai:small", "--no-mlflow"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while len(server.requests) < 11 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said, "Unclosed" in said) == (130, False, False)
    server.script = []
    assert len(rollbook.episodes("model")) == 3
    assert rollbook.resume("model", mlflow=False).metrics["episode_count"] == 30


ONE_CALL = ("--env=tests.toys:Counter", "--policy=openai:small", "--seeds=0", "--max-steps=1")


@pytest.mark.parametrize(
    ("typed", "stop"),
    [(r"\n\nQ:", "\n\nQ:"), ("[INST]", "[INST]"), (r'"\\n"', r"\n"), (r'["\n"]', ["\n"])],
)
def test_a_stop_string_is_sent_as_it_was_meant(server, call, typed, stop):
    server.script = [answer()]
    call("evaluate", *ONE_CALL, "--no-mlflow", f"--sampling=stop={typed}")
    assert server.requests[0]["stop"] == stop


@pytest.mark.parametrize("typed", [["['Q:']"], [r"[\n]"], ["[Q:,A:]"], ["Q:", "A:"]])
def test_stop_strings_that_are_no_json_list_are_refused(server, call, typed):
    result = call("evaluate", *ONE_CALL, *(f"--sampling=stop={one}" for one in typed), code=2)
    assert "write a list" in result.stderr
    assert not server.requests
