"""`gevlm train`."""

from collections.abc import Sequence

import tyro

from gevlm.train.config import TrainConfig


def main(arguments: Sequence[str], program: str) -> None:
    # Unlike parse_arguments, this accepts both --flag and --no-flag for a boolean.
    config = tyro.cli(TrainConfig, args=arguments, prog=program, config=(tyro.conf.DisallowNone,))
    from gevlm.train.run import train

    print(train(config))
