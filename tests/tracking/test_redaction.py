import json
from pathlib import Path

import pytest

import rollbook
from rollbook.redaction import redact, redact_settings
from tests.toys import Counter


@pytest.mark.parametrize(
    "template",
    [
        "OPENAI_API_KEY={} python model.py",
        "HF_TOKEN='{}' python model.py",
        "llm --api-key {} --fast",
        "llm --wandb-key {} --prompt-key question",
        'llm --password="{}"',
        "curl -H 'Authorization: Bearer {}' localhost",
        'curl -H "x-api-key: {}" localhost',
        "curl -H x-api-key:{} localhost",
        "curl -u me:{} localhost",
        "curl 'localhost/v1?key={}&n=1'",
        """curl -d '{{"api_key": "{}"}}'""",
        "postgresql://me:{}@localhost/db",
    ],
)
def test_a_secret_is_masked_and_the_rest_is_kept(template):
    unquoted = redact(template.format("s3cr3tvalue")).replace("'", "").replace('"', "")
    assert unquoted == template.format("***").replace("'", "").replace('"', "")


@pytest.mark.parametrize(
    "text",
    [
        "cat plan.json",
        "door_key:DoorKey",
        "guess_the_secret:Env",
        "python model.py --max-tokens 500 --tokenizer gpt2 --eos-token-id 2",
        'curl -H "Authorization: Bearer $OPENAI_API_KEY" http://localhost:8000/v1',
        "API_KEY=${MY_KEY} python task-generation-with-long-name.py",
        "KeyError: 'action'",
        "python train.py --prompt-key question --mask-token [MASK] data.answer_key=ground_truth",
        """python model.py --config '{"sort_key": "created_at", "image_token": "<image>"}'""",
    ],
)
def test_ordinary_text_is_untouched(text):
    assert redact(text) == text


def test_the_environments_secrets_are_masked_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "abcdefgh1234")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "whatever")
    assert redact("bad abcdefgh1234, whatever") == "bad ***, whatever"


def test_settings_are_masked_by_name():
    settings = {"api_key": "x", "max_tokens": 5, "eos_token": "</s>", "a": [{"password": "y"}]}
    assert redact_settings(settings) == settings | {"api_key": "***", "a": [{"password": "***"}]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt_key", "question"),
        ("reward_fn_key", "data_source"),
        ("answer_key", "extra_info.sentence2"),
        ("mask_token", "[MASK]"),
        ("image_token", "<|image_pad|>"),
        ("answer_token", "####"),
        ("step_token", "\n\n"),
        ("finalAnswerToken", "Answer:"),
    ],
)
def test_a_column_name_or_a_special_token_is_no_secret(name, value, monkeypatch):
    monkeypatch.setenv(name.upper(), value)
    settings = {name: value, "note": f"uses {value}"}
    assert redact_settings(settings) == settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "sunshine") for name in ("api_key", "token", "hub_token", "secret_key")),
        ("wandb_key", "0f3a9c5e7b1d2f4a6c8e"),
        ("service_key", "plain-words-that-open-doors"),
        ("service_key", "my_secret_value"),
        ("slack_token", "kqzvbnwjxhrtplmdgfcs"),
    ],
)
def test_a_credential_is_masked_by_its_name_or_its_look(name, value):
    assert redact_settings({name: value}) == {name: "***"}
    assert redact(f"run --{name} {value} {name}={value}") == f"run --{name} *** {name}=***"


def test_a_word_is_a_placeholder_as_a_key_but_not_as_a_password(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "lmstudio")
    monkeypatch.setenv("PGPASSWORD", "sunshine")
    assert redact("openai:lmstudio-community/m sunshine") == "openai:lmstudio-community/m ***"


def test_a_placeholder_is_masked_only_as_a_key_and_in_errors(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "anything")
    command = (
        'echo "Say $OPENAI_API_KEY"; env | grep ^OPENAI_API; '
        '[ $ROLLBOOK_SEED = 0 ] || { echo "bad $OPENAI_API_KEY" >&2; exit 1; }'
    )
    options = {"seeds": "0,1", "max_steps": 1, "mlflow": False}
    said, failed = rollbook.evaluate(Counter, completion_command=command, **options).episodes()
    assert said.turns[0].completion == "Say anything\nOPENAI_API_KEY=***\n"
    assert failed.error.endswith("bad ***")


def test_a_secret_in_a_completion_is_scored_as_written_and_stored_nowhere():
    secret = "31415926535"

    class Echo(Counter):
        def step(self, action):
            if self.state.pop("said", None):
                raise ValueError(f"{action} again")
            self.state["said"] = action["say"]
            return rollbook.Transition(self.state, float(action == {"say": secret}), info=action)

        def result(self):
            return rollbook.Result(metadata={secret: [secret]})

    command = f"""API_KEY={secret}; printf '{{"say": "%s"}}' $API_KEY"""
    result = rollbook.evaluate(Echo, completion_command=command, seeds=0, mlflow=False)
    (episode,) = result.episodes()
    assert (episode.steps[0].reward, episode.turns[0].completion) == (1, json.dumps({"say": "***"}))
    assert "{'say': '***'} again" in episode.error
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert secret.encode() not in stored
