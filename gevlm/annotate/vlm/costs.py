"""Token estimates and prices."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gevlm.annotate.records import TokenUsage

_BYTES_PER_TOKEN = 4
_OVERHEAD_TOKENS = 70  # of the message roles and the JSON schema
_TILE_PIXELS = 512


@dataclass(frozen=True)
class TokenPrice:
    """Dollars per million tokens."""

    input_price: float
    output_price: float

    def compute_cost(self, usage: TokenUsage) -> float:
        """Return the cost of `usage` in dollars."""
        return (usage.input_tokens * self.input_price + usage.output_tokens * self.output_price) / 1e6


ZERO_PRICE = TokenPrice(0, 0)
# OpenAI's list prices. Other models require `AnnotateConfig.price`.
LIST_PRICES = {
    **dict.fromkeys(("gpt-4o", "gpt-4o-2024-08-06", "gpt-4o-2024-11-20"), TokenPrice(2.5, 10)),
    **dict.fromkeys(("gpt-4o-mini", "gpt-4o-mini-2024-07-18"), TokenPrice(0.15, 0.6)),
}


def estimate_usage(model: str, input_text: str, image_size: tuple[int, int], output_text: str) -> TokenUsage:
    """Estimate one request's tokens. The image is counted with OpenAI's tile formula."""
    base_tokens, tokens_per_tile = (2833, 5667) if model.startswith("gpt-4o-mini") else (85, 170)
    image_tokens = base_tokens + tokens_per_tile * math.prod(math.ceil(side / _TILE_PIXELS) for side in image_size)
    return TokenUsage(
        input_tokens=_OVERHEAD_TOKENS + image_tokens + _estimate_text_tokens(input_text),
        output_tokens=_estimate_text_tokens(output_text),
    )


def sum_usages(usages: Iterable[TokenUsage]) -> TokenUsage:
    input_tokens = output_tokens = 0
    for usage in usages:
        input_tokens += usage.input_tokens
        output_tokens += usage.output_tokens
    return TokenUsage(input_tokens, output_tokens)


def _estimate_text_tokens(text: str) -> int:
    return math.ceil(len(text.encode()) / _BYTES_PER_TOKEN)
