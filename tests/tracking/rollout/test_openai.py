"""`openai:MODEL`, through the official client, against a loopback server that fails on cue."""

import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import rollbook
from tests.toys import Counter
from tracking.rollout.policies.openai import RETRIES

KEY = "plain-words-that-open-doors"
SOON = {"retry-after-ms": "1"}


def answer(content='{"add": 1}', finish="stop", **fields):
    choice = {"message": {"role": "assistant", "content": content, **fields}}
    usage = {"prompt_tokens": 11, "completion_tokens": 5}
    return 200, {"choices": [choice | {"finish_reason": finish}], "usage": usage}, {}


def failure(status, message="no", headers=SOON, **fields):
    return status, {"error": {"message": message, **fields}}, headers


class Handler(BaseHTTPRequestHandler):
    """Gives the scripted replies in turn, and then good ones. It does not list its models."""

    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.times.append(time.monotonic())
        server.authorization = self.headers["Authorization"]
        reply = server.script.pop(0) if server.script else answer()
        if reply == "hang":
            server.finished.wait()
        if reply in ("hang", "drop"):
            return
        status, body, headers = reply
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.times = [], [], []
        server.finished = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def no_back_off(monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)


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


def test_half_a_surrogate_pair_is_kept_and_the_conversation_goes_on(server):
    server.script = [answer("\ud83d\0")]
    (episode,) = evaluate(max_steps=2).episodes()
    assert [turn.completion for turn in episode.turns] == ["\ud83d\0", '{"add": 1}']


def test_a_busy_server_is_tried_again_after_a_pause(server):
    server.script = [failure(429, headers={}), failure(500), failure(503)]
    assert first_turn().parsed_ok
    assert len(server.requests) == 4
    assert server.times[1] - server.times[0] > 0.3


@pytest.mark.usefixtures("no_back_off")
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ([failure(400, "This model's maximum context length is 8")], "maximum context length"),
        ([failure(503, "overloaded")] * (RETRIES + 1), "failed (HTTP 503: overloaded)"),
        (["drop"] * (RETRIES + 1), "lost the model server"),
        ([(200, b"<html>Sign in", {})], "not a chat completion: <html>Sign in"),
        ([(200, {"choices": []}, {})], "not a chat completion"),
        ([answer(["a", "list"])], "not a chat completion"),
    ],
)
def test_other_failures_cost_one_episode(server, script, said):
    server.script = list(script)
    failed, played = evaluate(seeds="0,1").episodes()
    assert said in failed.error
    assert played.turns[0].parsed_ok


def test_a_time_out_costs_one_episode(server):
    server.script = ["hang"]
    failed, played = evaluate(seeds="0,1", timeout=1).episodes()
    assert "timed out after 1 s: raise --timeout" in failed.error
    assert played.turns[0].parsed_ok


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (failure(401), "needs a key: set OPENAI_API_KEY"),
        (failure(403), "check the rights"),
        (failure(404), "no model 'small'"),
        (failure(400, "Invalid model name passed in"), "no model 'small'"),
        ((400, {"detail": "Server is pinned to 'big'; requested 'small'."}, {}), "no model"),
        (failure(400, code="unsupported_value", param="top_p"), "refuses --top-p"),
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
        ("OPENAI_BASE_URL", "127.0.0.1:1/v1", "is not an address"),
        ("OPENAI_BASE_URL", "http://127.0.0.1:port/v1", "is not an address"),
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


def test_an_action_that_was_only_thought_of_is_not_taken(server):
    server.script = [answer('<think>Perhaps {"add": 7}</think>\n{"add": 1}')]
    turn = first_turn()
    assert (turn.reasoning, turn.completion) == ('Perhaps {"add": 7}', '{"add": 1}')
