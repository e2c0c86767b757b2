"""The `unifiedopt` command. Each subcommand is a module here with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata

from unifiedopt.errors import UnifiedOptError

COMMANDS = {
    "backends": "list the backends that are installed, and the selected one",
    "conform": "check that the backends and engines give the same weights",
    "diff": "explain why two frameworks' optimizers drift apart",
    "inspect": "show what is understood from a config file",
    "compare": "run optimizers on a problem and draw the result",
    "explain": "show an optimizer's equation, source and first steps",
}
MISUSE = 2


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="unifiedopt", description="One optimizer, six frameworks.")
    parser.add_argument("--version", action="version", version=f"unifiedopt {metadata.version('unifiedopt')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:  # a command pays for its own imports only
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    try:
        return int(args.run(args))
    except (UnifiedOptError, OSError) as error:
        print(f"unifiedopt {args.command}: {error}", file=sys.stderr)
        return MISUSE
    except KeyboardInterrupt:
        return 130
