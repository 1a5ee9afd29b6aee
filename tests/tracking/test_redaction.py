import pytest

from tracking.redaction import redact, redact_settings


@pytest.mark.parametrize(
    "template",
    [
        "OPENAI_API_KEY={} python model.py",
        "HF_TOKEN='{}' python model.py",
        "llm --api-key {} --fast",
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
