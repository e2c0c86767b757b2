"""`unifiedopt explain`: one optimizer's equation, source and first steps."""

import argparse

from rich.console import Console

from unifiedopt.options import parse_assignments
from unifiedopt.rules import RULES
from unifiedopt.teaching import explain
from unifiedopt.teaching.variants import VARIANTS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("optimizer", help=f"one of {', '.join([*RULES, *VARIANTS])}")
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="for example lr=0.01 like=keras")


def run(args: argparse.Namespace) -> int:
    Console().print(explain(args.optimizer, **parse_assignments(args.settings)))
    return 0
