"""`openai:MODEL`, through the official client, against a loopback server that fails on cue."""

import json
import socket
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import rollbook
from rollbook.rollout.policies.openai import LONGEST_PAUSE_S, RETRIES, OpenAIPolicy
from tests.toys import Counter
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


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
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
    taken, check_server = [], OpenAIPolicy._check_server

    def skip_pauses(policy):
        policy._closed.wait = taken.append
        check_server(policy)

    monkeypatch.setattr(OpenAIPolicy, "_check_server", skip_pauses)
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
def test_a_truncated_prompt_is_reported_once(server, caplog, monkeypatch, counts, goal, evidence):
    monkeypatch.setattr(Counter, "goal", goal)
    server.script = [answer(tokens=count) for count in counts] * 2
    assert evaluate(seeds="1,4", max_steps=3).metrics["success_rate"] == 1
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
    monkeypatch.setattr("openai.OpenAI", lambda **_: pytest.fail("a client was made"))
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
def test_a_cut_off_reply_is_reasoning_once_the_template_is_known_to_open_it(
    server, caplog, cut_off_first
):
    cut_off = answer('Perhaps {"add": 7}, or', "length")
    server.script = [cut_off] * cut_off_first + [answer('Hm</think>{"add": 1}'), cut_off]
    *_, last = evaluate(seeds=range(2 + cut_off_first)).episodes()
    turn = last.turns[0]
    assert (turn.reasoning, turn.completion) == ('Perhaps {"add": 7}, or', "")
    assert (turn.parsed_ok, turn.finish_reason) == (False, "length")
    assert ("were parsed as answers" in caplog.text) == cut_off_first


@pytest.mark.parametrize(
    ("key", "stored"), [("anything", "anything"), ("12345678", "***"), (KEY, "***")]
)
def test_the_key_never_changes_what_is_parsed_or_sent(server, monkeypatch, key, stored):
    class Guess(Counter):
        def step(self, action):
            return rollbook.Transition(f"You said {action['say']}", float(action["say"] == key))

    monkeypatch.setenv("OPENAI_API_KEY", key)
    text = json.dumps({"say": key})
    server.script = [answer(text, tokens=112345678)] * 2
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
