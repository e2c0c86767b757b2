"""`unifiedopt compare`: run optimizers on a problem, rank them and draw the result."""

import argparse
import inspect

from rich.console import Console
from rich.text import Text

from unifiedopt.teaching import PROBLEMS, compare

EXAMPLES = """examples:
  unifiedopt compare adam momentum lars --problem rosenbrock --out page.html
  unifiedopt compare rmsprop:like=torch rmsprop:like=keras --problem plateau --lr 0.05 --out paths.png
  unifiedopt compare sgd adam --problem "x**2 + sin(3*y)" --start 1 0.4 --out film.gif"""


def configure(parser: argparse.ArgumentParser) -> None:
    problems = "\n".join(f"  {name:20}{problem.lesson}" for name, problem in PROBLEMS.items())
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"problems:\n{problems}\n\n{EXAMPLES}"
    add = parser.add_argument
    add(
        "entries",
        nargs="*",
        metavar="ENTRY",
        help="an optimizer, with any settings: adam:beta_1=0.8,lr=0.01,like=keras,backend=torch,label=Mine "
        "(default: the problem's own selection)",
    )
    add(
        "--problem",
        default="rosenbrock",
        help="a name from the list below, a formula in x and y, or FILE.py:FUNCTION (default: %(default)s)",
    )
    add("--out", action="append", default=[], metavar="FILE", help=".html .png .svg .pdf .gif or .csv; repeatable")
    add("--start", nargs="+", type=float, metavar="NUMBER", help="the first point")
    add("--steps", type=int, help="updates in each run")
    add("--learning-rate", "--lr", type=float, metavar="RATE", help="fix the rate instead of tuning it")
    sweep = parser.add_mutually_exclusive_group().add_argument
    sweep("--rates", nargs="+", type=float, metavar="RATE", help="try exactly these rates")
    sweep("--no-sweep", dest="rates", action="store_const", const=(), help="run the fixed rates and no others")
    add("--seeds", type=int, help="repeats of each run, on a noisy problem")
    add("--noise", type=float, metavar="SIGMA", help="add Gaussian noise to the gradients of a 2-D problem")
    add("--backend", help="for the entries that name none")
    add("--title", help="the heading of the page or picture")
    add("--no-calm", dest="calm", action="store_false", help="draw the ranked runs, however wild their paths")


def run(args: argparse.Namespace) -> int:
    # Each option has the name of the argument of `compare` that it sets.
    options = {name: value for name, value in vars(args).items() if name in inspect.signature(compare).parameters}
    comparison = compare(*options.pop("entries"), **options)
    console = Console()
    console.print(comparison)
    for path in args.out:
        console.print(Text(f"Wrote {path}"), soft_wrap=True)
    return 0
