"""`gevlm features`."""

from collections.abc import Sequence

from gevlm.cli.common import parse_arguments, print_import_result
from gevlm.perception.uni3d.run import FeaturesConfig, extract_features


def main(arguments: Sequence[str], program: str) -> None:
    print_import_result(extract_features(parse_arguments(FeaturesConfig, arguments, program)))
