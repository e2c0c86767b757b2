"""Writes optimizers.md from the optimizer classes."""

import inspect
from pathlib import Path

from unifiedopt.display.plain import markdown
from unifiedopt.optimizer import RULES, Optimizer
from unifiedopt.options import Choice, positional_options
from unifiedopt.shared_options import FRAMEWORK_CONVENTIONS

INTRODUCTION = """# Optimizers

<!-- Written by docs/make_optimizers.py from the classes in unifiedopt/rules/. -->

In the equations w is the weight, g its gradient, η the learning rate, λ the weight decay and t the number of
the update, from 1. State starts at 0 unless an option says otherwise. Every option is also an attribute that
can be read, and set between steps.

`like=` takes a framework's formula and defaults to any backend. It only fills in the options below, and those
that you pass win. It reproduces conventions, not defects such as NaN or rounded hyperparameters. `"tf1"` is
`tf.compat.v1.train`, `"tf2"` is the Keras of TensorFlow up to 2.10, and `"djl"` is the Deep Java Library.

These are not reproduced:

- `Nadam(like="tf2")` treats a sparse gradient as the dense one, which the original does not.
- Keras's Muon picks embeddings out by name for AdamW; use `adam_weights` for that.
- MLX's Adafactor reads no rate under `relative_step`, and takes 0.01; here a rate that you pass is used.
- optax's schedule-free rules weigh a step by the next step's rate. That shows only while a schedule of yours rises.
- Keras's ScheduleFreeAdamW follows its formula on JAX. On TensorFlow it reads the new z where it means the old one.
"""


def option_table(options):
    rows = []
    for name, option in options.items():
        words = f" ({', '.join(f'`{w}`' for w in option.check.words)})" if isinstance(option.check, Choice) else ""
        rows.append([f"`{name}`", f"`{option.default!r}`", option.doc.removesuffix(".") + words])
    return markdown(["Option", "Default", "Meaning"], rows)


def like_table(conventions, defaults):
    rows = []
    for like, values in conventions.items():
        changed = [f"`{name}={value!r}`" for name, value in values.items() if defaults(like).get(name) != value]
        rows.append([f"`{like}`", ", ".join(changed) or "nothing"])
    return markdown(["`like=`", "Sets"], rows)


def section(rule):
    positional = ", ".join(positional_options(rule))
    own = {name: option for name, option in rule.options.items() if option is not Optimizer.options.get(name)}

    def shared_by(like):
        return rule.resolved({}) | FRAMEWORK_CONVENTIONS[like]

    return "\n\n".join(
        [
            f"## {rule.__name__}",
            f"`uo.{rule.__name__}({positional})`. {inspect.getdoc(rule)} From {rule.paper}.",
            f"```text\n{rule.equation}\n```",
            option_table(own),
            *([like_table(rule.conventions, shared_by)] if rule.conventions else []),
        ]
    )


def page():
    shared = [
        "## Options of every optimizer",
        "All but the first are keyword-only. [Recipes](recipes.md) shows how they combine.",
        option_table(Optimizer.options),
        "Each `like=` sets these for all of its optimizers, and more for each one as listed further down:",
        like_table(FRAMEWORK_CONVENTIONS, lambda like: {}),
    ]
    built_in = [rule for rule in RULES.values() if rule.__module__.startswith("unifiedopt.rules.")]
    return INTRODUCTION + "\n" + "\n\n".join([*shared, *map(section, built_in)]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("optimizers.md").write_text(page(), "utf-8")
