"""The commands. Each is a function that adds its flags to a parser, parses and runs.

A function's docstring is its help. Heavy imports wait until it has parsed, so that help is instant.
"""

import contextlib
import inspect
import io

from pipeline.commands.datasets import build, detokenize, plan, replay, verify
from pipeline.commands.experiments import diff, edit, find
from pipeline.commands.files import convert, export, merge, tokenize
from pipeline.commands.questions import report, show, trace
from pipeline.flags import Parser

_FROM_INPUT = build, plan, convert, tokenize, replay
_FROM_OUTPUT = verify, show, trace, find, detokenize, report, edit, diff, merge, export
COMMANDS = {command.__name__: command for command in (*_FROM_INPUT, *_FROM_OUTPUT)}


def new_parser(name: str) -> Parser:
    return Parser(prog=f"preshuffle {name}", description=inspect.getdoc(COMMANDS[name]))


def full_parser(name: str) -> Parser:
    """Returns a command's parser with all its flags, by asking the command for its help."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        COMMANDS[name](parser := new_parser(name), ["--help"])
    return parser
