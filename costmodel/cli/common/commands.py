"""What every command does beyond Typer's own parsing."""

from collections import Counter
from pathlib import Path
from typing import Any

import typer.core

from costmodel.support.errors import log


class Command(typer.core.TyperCommand):
    """A command that warns when a second use of an option replaces the first."""

    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        _, _, given = self.make_parser(context).parse_args(list(words))
        for option, uses in Counter(given).items():
            if uses > 1 and not option.multiple and not getattr(option, "is_flag", False):
                log.warning(f"{option.opts[-1]} takes one value and is given {uses} times, so only the last counts.")
        return super().parse_args(context, words)


class FeaturisingCommand(Command):
    """A command that featurises its `logs`. Its workers start on other cores while it imports JAX."""

    def invoke(self, context: Any) -> Any:
        from costmodel.datasets.logs.pieces import start_workers_early

        if not context.params.get("ray"):
            start_workers_early(map(Path, context.params["logs"] or ()))
        return super().invoke(context)
