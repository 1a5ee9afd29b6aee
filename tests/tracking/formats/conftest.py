import pytest

import rollbook


@pytest.fixture
def watch(monkeypatch):
    """Does one of the acts after every third look, and then presses Ctrl-C."""

    def run(folder, *acts):
        pauses = iter([act for each in acts for act in (None, None, each)] + [None] * 3)

        def pause(_):
            if (act := next(pauses, "stop")) == "stop":
                raise KeyboardInterrupt
            if act:
                act()

        monkeypatch.setattr("rollbook.api.imports.sleep", pause)
        return rollbook.import_runs(folder, watch=True, mlflow=False).runs

    return run
