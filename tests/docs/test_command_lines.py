"""Every `daskstack` command line in the docs is one that the command accepts. None is run here."""

import re
import shlex

import pytest
import typer

from daskstack.cli import run
from daskstack.cli.app import app
from tests.docs.pages import PAGES, ROOT, blocks, inline_code, prose

CLI = typer.main.get_command(app)
_COMMAND = re.compile(r"(?:^|&& |; |\| |\$\()daskstack ([^\n#&;|<>)]*)", re.M)


def fault(line, *, is_whole):
    """A mention in a sentence need not be whole: it may leave out arguments and an option's value."""
    words = shlex.split(re.sub(r"[\[\]]", "", line))
    command, words = (CLI, words) if words[0][0] == "-" else (CLI.commands.get(words[0]), words[1:])
    if command is not CLI and hasattr(command, "commands") and words:
        command, words = command.commands.get(words[0]), words[1:]
    if command is None:
        return "no such command"
    context = command.context_class(command, **command.context_settings)
    parameters = command.get_params(context)
    valued = [name for one in parameters if not getattr(one, "is_flag", True) for name in one.opts]
    if words and words[-1] in valued and not is_whole:
        words.append("VALUE")
    if isinstance(command, run.Command):
        words = run.options_first(words, set(valued))
    try:
        # The parser alone, since `--install-completion` acts as soon as its value is processed.
        values, extra, _ = command.make_parser(context).parse_args(words)
    except typer.TyperException as error:
        return str(error)
    missing = [one.name for one in parameters if one.required and not values.get(one.name)]
    if extra:
        return f"extra {extra}"
    return f"missing {missing}" if missing and is_whole else None


def table_of_commands():
    section = prose(ROOT / "docs/operations.md").partition("## Commands")[2].partition("\n## ")[0]
    return re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| (`.*?) \| ", section, re.M)))


def faults(lines, *, is_whole):
    return {line: found for line in lines if (found := fault(line, is_whole=is_whole))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_command_lines_parse(page):
    scripts = "\n".join(block.text for block in blocks(page, "sh")).replace("\\\n", " ")
    assert faults(_COMMAND.findall(scripts), is_whole=True) == {}
    assert faults(_COMMAND.findall("\n".join(inline_code(page))), is_whole=False) == {}


def test_the_table_of_commands_parses_and_lists_them_all():
    assert faults(table_of_commands(), is_whole=False) == {}
    assert {line.split()[0] for line in table_of_commands()} == set(CLI.commands)


def test_wrong_command_lines_are_noticed():
    script = """
daskstack deploy dev
cd ml && daskstack up dev --force  # comment
eval "$(daskstack shell-env)"
daskstack destroy dev prod
daskstack outputs dev --output
daskstack run prod prophet backtest.py --horizon 48
daskstack job stop prod ID
daskstack job wait prod ID --timeout 1h
"""
    wrong = faults(_COMMAND.findall(script), is_whole=True)
    assert [line.split()[0] for line in wrong] == ["deploy", "up", "shell-env", "destroy", "outputs", "job"]
