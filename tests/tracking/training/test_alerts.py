"""Alerts of a running training: the callback, the webhook and the stop."""

import json
import math
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Empty, SimpleQueue
from urllib.parse import urlsplit

import pytest
import torch

import rollbook
from rollbook.api.runs import show_run
from rollbook.redaction import redact
from rollbook.runs.webhook import post
from tests.tracking.formats.harness_files import verl_step
from tests.tracking.training.trainers import make_trainer, prompts

SECRET = "/services/T0SECRET/B0SECRET/s3cr3ts3cr3t"
HOSTILE = "<!channel> & <http://example.com|click>"


@pytest.fixture
def posts(monkeypatch):
    """What a webhook on loopback gets. It redirects a post to `/moved`."""
    received = SimpleQueue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.put(body | {"path": self.path, "type": self.headers["Content-Type"]})
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("ROLLBOOK_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}{SECRET}")
        yield received
        server.shutdown()


def taken(posts, count):
    found = [posts.get(timeout=30) for _ in range(count)]
    with pytest.raises(Empty):
        posts.get(timeout=0.5)
    return found


def giving_up(step):
    """From step 16 on, every task gets one reply, which fails."""
    for task in range(4 * step, 4 * step + 4):
        for sample in range(4):
            is_right = step <= 15 and sample > task % 2
            text = f"It is {task + sample}." if step <= 15 else "I give up."
            turns = [{"prompt": f"Task {task}", "completion": text}]
            place = {"task": task, "group": task, "turns": turns}
            yield place | {"success": is_right, "total_reward": is_right + sample / 100}


@pytest.mark.slow
def test_a_loop_is_told_once_and_stopped_even_if_it_never_asks(posts, caplog):
    alerts = []
    options = {"on_alert": alerts.append, "stop_on": ["outcome_falls"], "mlflow": False}
    with rollbook.start_training(HOSTILE, **options) as training:
        for step in range(1, 200):
            training.log_rollouts(step, giving_up(step))
    run = show_run("latest")
    assert 18 <= step <= 26
    assert (run.run.status, run.metrics["episode_count"]) == ("finished", 16 * step)
    assert "Stopped on: outcome_falls from step 16" in repr(run)
    kinds = [alert.kind for alert in alerts]
    assert {"outcome_falls", "answer_collapse"} <= set(kinds)
    assert len(set(kinds)) == len(kinds) == sum("Try: " in text for text in caplog.messages)

    sent = taken(posts, len(kinds))
    assert {(one["path"], one["type"]) for one in sent} == {(SECRET, "application/json")}
    [text] = [one["text"] for one in sent if "outcome_falls from step 16" in one["text"]]
    assert "&lt;!channel&gt; &amp; &lt;http" in text
    link = f"/rollbook/episodes?run={run.run_id}&event=outcome_falls&of=success"
    assert text.endswith(f"<http://127.0.0.1:5000{link}|Its episodes>")
    assert text.count("<") == 1
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not [path for path in files if b"T0SECRET" in path.read_bytes()]
    assert "T0SECRET" not in caplog.text

    # What was posted is no news after a resume, unless that goes back to before it began.
    for resume_step, count in ((step, 0), (10, len(kinds))):
        with rollbook.start_training(run.run_id, resume_step=resume_step, mlflow=False) as again:
            for later in range(resume_step + 1, step + 1):
                again.log_rollouts(later, giving_up(later))
        taken(posts, count)
    assert "stopped_on" not in show_run("latest").run.provenance


@pytest.mark.slow
def test_nothing_stops_by_default_and_a_dead_webhook_or_callback_holds_nothing_up(
    monkeypatch, caplog
):
    def failing(alert):
        raise RuntimeError(f"no route to {SECRET}")

    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}{SECRET}"
        monkeypatch.setenv("ROLLBOOK_WEBHOOK_URL", address)
        with rollbook.start_training(on_alert=failing, mlflow=False) as training:
            for step in range(1, 13):
                training.log_metrics(step, {"loss": math.nan})
            assert not training.should_stop
            silent.settimeout(30)
            connection, _ = silent.accept()
            # The trainer has had its alert, and the post is still waiting for an answer.
            with connection:
                connection.settimeout(0.3)
                with pytest.raises(TimeoutError):
                    list(iter(lambda: connection.recv(9999), b""))
    assert "on_alert failed (no route to /***). Training continues" in caplog.messages


def variety(completions, **_):
    return [len(set(each)) / 7 for each in completions]


@pytest.mark.slow
def test_a_real_training_that_diverges_posts_saves_and_stops(posts):
    def steps_up(step):
        return 1 if step < 15 else 3000

    inputs = {"train_dataset": prompts(range(64)), "reward_funcs": [variety]}
    trainer = make_trainer(inputs, learning_rate=1e-3, beta=0.1, max_steps=300)
    trainer.create_optimizer()
    trainer.create_scheduler = lambda *_, **__: setattr(
        trainer, "lr_scheduler", torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, steps_up)
    )
    alerts, kinds = [], ["kl_spike", "reward_falls", "non_finite"]
    rollbook.track(trainer, on_alert=alerts.append, stop_on=kinds, mlflow=False)
    trainer.train()
    last = trainer.state.global_step
    assert 15 < last < 40
    assert Path(f"out/checkpoint-{last}/optimizer.pt").exists()
    stopped = show_run("grpo").run.provenance["stopped_on"]
    assert stopped.split()[0] in kinds
    assert any(stopped in one["text"] for one in taken(posts, len(alerts)))


@pytest.mark.slow
def test_a_watched_folder_is_posted_once(posts, monkeypatch):
    for step in range(1, 13):
        verl_step(step, wins=0)

    def interrupt_at_last(_, looks=[]):  # noqa: B006
        looks.append(None)
        if len(looks) % 3 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr("rollbook.api.imports.sleep", interrupt_at_last)
    rollbook.import_runs("exp", watch=True, mlflow=False)
    kinds = {event.kind for event in rollbook.diagnose("latest").problems}
    assert "no_learning_signal" in kinds
    assert any("no_learning_signal from step 1" in one["text"] for one in taken(posts, len(kinds)))
    rollbook.import_runs("exp", watch=True, mlflow=False)
    taken(posts, 0)


def test_a_webhook_is_not_followed_elsewhere_and_its_address_stays_secret(posts):
    address = os.environ["ROLLBOOK_WEBHOOK_URL"]
    assert post(f"http://{urlsplit(address).netloc}/moved", b"{}") == "HTTP 302"
    assert [one["path"] for one in taken(posts, 1)] == ["/moved"]
    assert redact(f"curl {address} failed") == "curl *** failed"


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"stop_on": ["kl_spikes"]}, {}, "stop_on has 'kl_spikes': give some of outcome_falls"),
        ({"stop_on": True}, {}, "stop_on has True"),
        ({"on_alert": "print"}, {}, "give a function"),
        ({}, {"ROLLBOOK_STOP_ON": "kl_spike,nan"}, "ROLLBOOK_STOP_ON has 'nan'"),
        ({}, {"ROLLBOOK_ON_ALERT": "nowhere:tell"}, "give module:function"),
        ({}, {"ROLLBOOK_WEBHOOK_URL": f"hooks{SECRET}"}, "^ROLLBOOK_WEBHOOK_URL is no web [^T]*$"),
    ],
)
def test_a_bad_setting_is_refused_before_the_run_starts(options, variables, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rollbook.InputError, match=message):
        rollbook.start_training(**options)
    assert not list(Path().iterdir())
