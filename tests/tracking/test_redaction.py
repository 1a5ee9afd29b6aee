import json
from pathlib import Path

import pytest
from hypothesis import given, settings

import rollbook
from rollbook.api.export import export_run
from rollbook.records.episode import mask_secrets
from rollbook.records.values import replace_leaves
from rollbook.redaction import Secret, redact, redact_settings
from tests.toys import Counter, record
from tests.tracking import strategies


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


KEY = "QZ7-made-up-0123"


def is_anywhere(text=KEY):
    files = (path for path in Path(".rollbook").rglob("*") if path.is_file())
    return any(text.encode() in path.read_bytes() for path in files)


def texts_with(text):
    """For each field that can hold text, an episode with it there and nowhere else."""
    said = {"role": "user", "content": [{"type": "text", "text": text}]}
    call = {"function": {"name": "f", "arguments": json.dumps({"key": text})}}
    names = ("task", "scenario", "difficulty", "group", "split", "truth", "error")
    in_turn = [{name: text} for name in ("prompt", "completion", "reasoning", "finish_reason")]
    in_step = [{name: text} for name in ("action", "action_label", "observation")]
    fields = [
        *({name: text} for name in names),
        *({name: {text: 1}} for name in ("metadata", "terms", "outcomes")),
        *({"turns": [one, {}]} for one in [*in_turn, {"messages": [said]}, {"tool_calls": [call]}]),
        *({"steps": [one]} for one in [*in_step, {"info": {"a": [text]}}, {"terms": {text: 1}}]),
        {"last_messages": [said]},
    ]
    return [{"task": "t"} | one for one in fields]


@pytest.mark.parametrize("secret", [KEY, f'{KEY}"\né'])
@pytest.mark.parametrize("way", ["log", "train", "import"])
def test_a_secret_is_masked_in_any_field_however_the_episode_arrives(way, secret, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", secret)
    episodes = texts_with(f"<{secret}>")
    if way == "log":
        with rollbook.start_run("run", mlflow=False) as run:
            for episode in episodes:
                run.log_episode(episode)
    elif way == "train":
        with rollbook.start_training("run", mlflow=False) as training:
            training.log_rollouts(1, episodes)
    else:
        monkeypatch.delenv("SERVICE_TOKEN")
        export_run(record(episodes, home="theirs").run_id, "run.jsonl", home="theirs")
        monkeypatch.setenv("SERVICE_TOKEN", secret)
        rollbook.import_runs("run.jsonl", mlflow=False)
    assert not is_anywhere()
    stored = [one.model_dump_json() for one in rollbook.episodes("run")]
    assert len(stored) == len(episodes)
    assert sum("<***>" in one for one in stored) >= len(episodes) - (way == "train")  # its split


@settings(max_examples=25)
@given(strategies.episodes | strategies.long_episodes)
def test_masking_changes_nothing_else(episode):
    def dump(one):
        return repr(replace_leaves(one.model_dump(), repr))

    assert mask_secrets(episode, [Secret(KEY)]) is episode
    with_key, expected = (episode.model_copy(update={"truth": text}) for text in (KEY, "***"))
    assert dump(mask_secrets(with_key, [Secret(KEY)])) == dump(expected)
    assert with_key.truth == KEY


class Leaky(Counter):
    def __init__(self, api_key=KEY, url=""):
        super().__init__()
        self._shown = f"The key is {api_key}. {url}"

    def describe(self, observation):
        return self._shown


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        ({"WANDB_API_KEY": KEY}, {}),
        ({"HTTPS_PROXY": f"http://me:{KEY}@127.0.0.1:1"}, {}),
        ({}, {"api_key": KEY}),
        ({}, {"url": f"http://me:{KEY}@127.0.0.1:1"}),
    ],
)
def test_what_an_environment_shows_a_function_is_masked_also_on_resuming(
    variables, arguments, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    seen = []

    def policy(messages):
        seen.append(messages[-1]["content"])
        assert len(seen) > 1
        return seen[-1]

    options = {"env_args": arguments, "workers": 1, "mlflow": False}
    run = rollbook.evaluate(Leaky, policy, seeds="0,1", max_steps=3, **options)
    for episode in rollbook.resume(run, policy, retry_errors=True, **options).episodes():
        assert episode.turns[-1].prompt.count("The key is ***.") == 5
    assert all(KEY in text for text in seen)
    assert not is_anywhere()


def test_a_logged_runs_own_key_is_masked_but_not_the_password_of_a_task():
    params = {"client": {"api_key": KEY}, "system": "The password: swordfish9"}
    with rollbook.start_run("run", params=params, mlflow=False) as run:
        run.log_episode({"task": "t", "truth": f"{KEY} swordfish9"})
    assert rollbook.episodes("run")[0].truth == "*** swordfish9"


def test_a_trainings_own_key_is_masked_in_its_checkpoints_episodes():
    with rollbook.start_training("run", params={"api_key": KEY}, mlflow=False) as training:
        result = training.log_checkpoint(0, "weights", [{"task": "t", "truth": KEY}])
    assert [episode.truth for episode in result.episodes()] == ["***"]
    assert not is_anywhere()


def test_a_common_word_in_another_programs_url_is_kept_in_prose(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://postgres:postgres@127.0.0.1/db")
    [episode] = record([{"task": "t", "truth": "Use postgres, as postgres:postgres@db"}]).episodes()
    assert episode.truth == "Use postgres, as postgres:***@db"


def test_annotations_are_masked(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", KEY)
    record([{"task": "t", "turns": [{"prompt": "a", "completion": "b"}]}])
    ways = [
        {"function": lambda episode: KEY},
        {"judge": lambda prompt: f"{KEY}\nANSWER: no", "question": f"Is it {KEY}?"},
        {"regex": KEY},
        {"episode": 1, "value": KEY, "note": KEY},
    ]
    for number, way in enumerate(ways):
        rollbook.annotate("run", name=f"mark{number}", **way)
    assert len(rollbook.query("SELECT * FROM annotations")) == len(ways)
    assert not is_anywhere()
