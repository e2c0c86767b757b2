"""`unifiedopt diff`. It imports no framework."""

import argparse

from unifiedopt.diagnosis import diff
from unifiedopt.diagnosis.sides import FRAMEWORKS
from unifiedopt.options import parse_assignments


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Example: unifiedopt diff rmsprop torch keras momentum=0.9. Exit 0: they agree. Exit 1: they differ."
    )
    parser.add_argument("optimizer", metavar="OPTIMIZER", help="such as adam or rmsprop")
    parser.add_argument("a", metavar="A", help=f"one of {', '.join(FRAMEWORKS)}")
    parser.add_argument("b", metavar="B", help="the framework that should match A")
    parser.add_argument(
        "settings", metavar="name=value", nargs="*", default=[], help="for both sides; keras.epsilon=1e-8 is for one"
    )


def run(args: argparse.Namespace) -> int:
    difference = diff(args.optimizer, args.a, args.b, **parse_assignments(args.settings))
    print(difference)
    return 0 if difference.agree else 1
