"""The `preshuffle` command: picks the subcommand, and turns errors into a line and a status."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Sequence

import preshuffle
from pipeline.commands import COMMANDS, new_parser
from preshuffle.errors import PreshuffleError, UsageError, plain_errors
from preshuffle.messages import inert, nearest

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with plain_errors():
            _dispatch(sys.argv[1:] if arguments is None else arguments)
            sys.stdout.flush()
    except PreshuffleError as error:
        return _fail(str(error), error.exit_status)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return _fail("interrupted; run the same command again to finish", _INTERRUPTED)
    return 0


def console_script() -> int:
    # Importing Beam makes a million objects and no garbage; collect far less often than usual.
    gc.set_threshold(200_000)
    sys.unraisablehook = _repeat_lost_interrupt
    status = main()
    # Spares the interpreter a last collection of all that Beam imported.
    gc.freeze()
    return status


def _repeat_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops a KeyboardInterrupt that lands in a finalizer or a weak reference's callback."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(unraisable)


def _dispatch(arguments: Sequence[str]) -> None:
    name = arguments[0] if arguments else None
    if name in ("-h", "--help", "help"):
        print(_overview())
    elif name == "--version":
        print(f"preshuffle {preshuffle.__version__}")
    elif name in COMMANDS:
        COMMANDS[name](new_parser(name), arguments[1:])
    elif name is None:
        raise UsageError(f"name a command\n\n{_overview()}")
    else:
        raise UsageError(f"no command is named {name!r}{nearest(name, COMMANDS) or '; see --help'}")


def _overview() -> str:
    commands = (
        f"  {name:12}{str(each.__doc__).splitlines()[0]}" for name, each in COMMANDS.items()
    )
    return "\n".join(
        [
            "usage: preshuffle COMMAND [--help]\n",
            "Turns text shards into the exact token batches a language model trains on.\n",
            *commands,
            "\nstart with:\n  preshuffle build --input 'pile/*.jsonl.zst' --output out/",
            "\nexit status: 0 success, 1 bad data or a failed check, 2 bad usage",
        ]
    )


def _fail(message: str, status: int) -> int:
    print(f"preshuffle: {inert(message)}", file=sys.stderr)
    return status
