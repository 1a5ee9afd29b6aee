"""The help groups commands and options by job, and leaves none out."""

import re

import pytest
from rollbook.cli import main


def sections(text):
    found = re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", text)
    return {title: re.findall(r"(?m)^  (?:-\w, )?(\S+)", body) for title, body in found}


def test_each_command_is_listed_once_with_its_whole_summary(call):
    printed = call("--help").stdout
    listed = sections(printed)
    del listed["Options"]
    assert listed["Compare models"] == ["compare", "leaderboard"]
    assert sorted(name for names in listed.values() for name in names) == sorted(main.commands)
    for name, command in main.commands.items():
        assert f"  {name:11}  {command.help.splitlines()[0]}\n" in printed


@pytest.mark.parametrize("name", main.commands)
def test_each_option_is_listed_once_in_a_short_section(call, name):
    listed = sections(call(name, "--help").stdout)
    flags = [one.opts[0] for one in main.commands[name].params if one.opts[0].startswith("-")]
    assert [flag for section in listed.values() for flag in section] == [*flags, "--help"]
    assert max(map(len, listed.values())) <= 13
