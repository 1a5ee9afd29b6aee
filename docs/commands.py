"""Write docs/commands.md from the commands' own help: python -m docs.commands"""

from pathlib import Path

import click
from rollbook.cli import main

PAGE = Path(__file__).with_suffix(".md")
_WIDTH = 100
_OPENING = """\
<!-- Written by `python -m docs.commands`. Change the help in cli/, and run that again. -->

# Commands

What `--help` prints. [Evaluating](evaluate.md) has the exit codes and the settings.
"""
_COMPLETION = """\
## Shell completion

Put the line for your shell in its start-up file, after whatever puts `rollbook` on the `PATH`:

| shell | file | line |
|---|---|---|
| bash 4.4 or newer | `~/.bashrc` | `eval "$(_ROLLBOOK_COMPLETE=bash_source rollbook)"` |
| zsh, after `compinit` | `~/.zshrc` | `eval "$(_ROLLBOOK_COMPLETE=zsh_source rollbook)"` |
| fish | `~/.config/fish/config.fish` | `_ROLLBOOK_COMPLETE=fish_source rollbook \\| source` |

Tab then completes commands, options, choices and paths. A RUN completes to the labels in the store,
and after `label@` to its checkpoints; in bash that needs `shopt -u hostcomplete`. A label that
would need quotes is not offered. The store is only read, and if it cannot be, nothing is offered.
"""


def page() -> str:
    root = click.Context(main, None, "rollbook", terminal_width=_WIDTH, **main.context_settings)
    contexts = [root, *(click.Context(one, root, name) for name, one in main.commands.items())]
    sections = [f"## {one.command_path}\n\n```text\n{one.get_help()}\n```\n" for one in contexts]
    return "\n".join([_OPENING, *sections, _COMPLETION])


if __name__ == "__main__":
    PAGE.write_text(page())
