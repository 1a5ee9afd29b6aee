"""The database's password is in no error and no record, however it is written."""

import io
import secrets
import socket
import traceback
from urllib.parse import quote

import psycopg
import pytest
from psycopg import sql

from rollbook import evaluate, query
from rollbook.api.export import export_run
from rollbook.api.maintenance import copy_home
from rollbook.errors import RollbookError
from rollbook.redaction import redact
from rollbook.settings import Home
from rollbook.store.engines import store_url
from tests.toys import Counter, record

# Each has a Q and a Z, which nothing else in the messages and records below has together.
PASSWORDS = ["QZ", "QZ-long-enough", "$QZ", "QZ/a b", "a;b,'QZ\"", "QZ:é\\%+#?", "a@QZ&b=QZ"]
URLS = {
    "escaped": "postgresql://{user}:{escaped}@{place}",
    "bare": "postgresql://{user}:{bare}@{place}",
    "query": "postgres://{user}@{place}?password={escaped}&sslmode=prefer",
}
MALFORMED = [
    "postgresql://{user}:{bare}",
    "postgresql:/{user}:{bare}@{place}",
    "{user}:{bare}@{place}",
    "mysql://{user}:{bare}@{place}",
    "postgresql://{user}:{escaped}@127.0.0.1:port/db",
    "postgresql://{user}:{escaped}@{place}?nonsense=1",
    "host=127.0.0.1 password={bare}",
]


def use(monkeypatch, template, password, user, place):
    escaped = quote(password, safe="")
    bare = password.replace("@", "%40")  # or a part of it would be looked up as a host
    url = template.format(user=user, bare=bare, escaped=escaped, place=place)
    monkeypatch.setenv("ROLLBOOK_DATABASE_URL", url)


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.slow
def test_no_error_has_it(password, postgres, closed_port, monkeypatch):
    record([{"task": "a"}])
    attempts = [
        *((template, closed_port) for template in [*URLS.values(), *MALFORMED]),
        *((template, postgres.port) for template in URLS.values()),  # a wrong password
    ]
    for template, port in attempts:
        use(monkeypatch, template, password, "rollbook", f"127.0.0.1:{port}/postgres")
        for action in (lambda: query("SELECT 1"), copy_home):
            with pytest.raises(RollbookError, match="ROLLBOOK_DATABASE_URL") as failure:
                action()
            assert "QZ" not in "".join(traceback.format_exception(failure.value)), template


@pytest.mark.parametrize(
    ("password", "form"),
    list(zip(PASSWORDS, [*URLS, "bare", "query", "bare", "query"], strict=True)),
)
@pytest.mark.slow
def test_no_record_has_it_though_a_command_prints_it(password, form, postgres, monkeypatch):
    name = f"user_{secrets.token_hex(4)}"
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as connection:
        connection.execute(sql.SQL(f"CREATE ROLE {name} LOGIN PASSWORD {{}}").format(password))
        connection.execute(f"CREATE DATABASE {name} OWNER {name}")
    use(monkeypatch, URLS[form], password, name, f"127.0.0.1:{postgres.port}/{name}")
    monkeypatch.setenv("PGPASSWORD", password)
    telling = "env | grep -e DATABASE_URL -e PGPASS"
    command = f'{telling}; [ "$ROLLBOOK_SEED" = 0 ] || {{ {telling} >&2; exit 1; }}'
    result = evaluate(
        Counter,
        completion_command=command,
        seeds="0,1",
        max_steps=1,
        output_dir="out",
        mlflow=False,
    )

    exported = io.BytesIO()
    export_run("latest", exported)
    for text in (exported.getvalue().decode(), result.file.read_text()):
        assert "PGPASSWORD=***" in text
        assert "QZ" not in text


@pytest.mark.parametrize(
    ("password", "said"),
    [
        ("a@QZ", "failed to resolve host 'QZ@127.0.0.1'"),
        ("a@QZ/b:QZ2", "at postgresql+psycopg://me:***@QZ/b%3AQZ2%40127.0.0.1/db (no host 'QZ')"),
    ],
)
def test_what_follows_a_bare_at_sign_is_masked_where_it_is_taken_for_the_host(
    password, said, monkeypatch
):
    monkeypatch.setenv("ROLLBOOK_DATABASE_URL", f"postgresql://me:{password}@127.0.0.1/db")
    assert "QZ" not in redact(said)
    assert "127.0.0.1" in redact(said)


@pytest.mark.parametrize("password", ["a@QZ", "a@QZ/b"])
def test_a_bare_at_sign_is_refused_before_any_host_is_looked_up(password, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_DATABASE_URL", f"postgresql://me:{password}@127.0.0.1/db")
    with pytest.raises(RollbookError, match="write it as %40"):
        store_url(Home.locate())


def test_a_short_password_is_left_alone_where_it_is_an_ordinary_word(monkeypatch):
    monkeypatch.setenv("ROLLBOOK_DATABASE_URL", "postgresql://me:test@127.0.0.1:5432/db")
    assert redact("a test of mine:test, at 5432") == "a test of mine:test, at 5432"
    assert redact("{'password': 'test'} me:test@") == "{'password': '***'} me:***@"
