"""Resolution and validation of an `AnnotateConfig`, before Ray starts or any request is sent."""

import os
import re
from collections import defaultdict
from itertools import batched
from urllib.parse import urlsplit

from pydantic import SecretStr

from gevlm.annotate.config import RECIPES, AnnotateConfig
from gevlm.annotate.pipeline.inputs import SceneChunk, WorkerConfig
from gevlm.annotate.vlm import prompts
from gevlm.annotate.vlm.annotator import VlmConfig
from gevlm.annotate.vlm.costs import LIST_PRICES, ZERO_PRICE, TokenPrice
from gevlm.annotate.vlm.parameters import RequestOptions, parse_extra_body
from gevlm.annotate.vlm.request_limiter import RequestLimits
from gevlm.annotate.vlm.response_cache import ResponseCache
from gevlm.data.example import Example, validate_example
from gevlm.errors import InputError, Option
from gevlm.io.text_files import read_text
from gevlm.store import GROUND_TRUTH_OBJECT_SET, RULE_BASED_ANNOTATOR, Store, validate_name

OPENAI_BASE_URL = "https://api.openai.com/v1"
MAX_EXAMPLES_PER_CHUNK = 128  # bounds the number of images in one task's memory
MAX_OBJECTS_PER_SCENE = 500  # spatial relations are computed for every pair
_MAX_NAME_LENGTH = 100


def create_worker_config(config: AnnotateConfig, store: Store) -> WorkerConfig:
    vlm_config = None
    if config.model:
        vlm_config = VlmConfig(
            annotation_prompt=prompts.load_prompt(config.prompt, prompts.ANNOTATION_PROMPT),
            base_url=_resolve_base_url(config),
            model=config.model,
            rating_prompt=prompts.load_prompt(config.rating_prompt, prompts.RATING_PROMPT),
        )
    return WorkerConfig(
        recipe=RECIPES[config.recipe],
        rating_fraction=config.rate,
        vlm=vlm_config,
        cache=ResponseCache.open(store.directory / "replies"),
        timeout=config.timeout,
        request_options=RequestOptions(
            max_output_tokens=config.max_output_tokens, extra_body=parse_extra_body(config.extra_body)
        ),
    )


def resolve_price(config: AnnotateConfig) -> TokenPrice | None:
    price = TokenPrice(*config.price) if config.price else LIST_PRICES.get(config.model or "")
    if config.model and config.max_cost is not None and price is None:
        raise InputError(
            [Option("max_cost"), " requires ", Option("price"), f", since the price of {config.model} is unknown"]
        )
    return price


def create_request_limits(config: AnnotateConfig) -> RequestLimits:
    return RequestLimits(
        requests_per_minute=config.requests_per_minute,
        tokens_per_minute=config.tokens_per_minute,
        concurrency=config.concurrency,
        max_cost=config.max_cost,
        price=resolve_price(config) or ZERO_PRICE,
        timeout=config.timeout,
    )


def read_api_key(config: AnnotateConfig) -> SecretStr:
    api_key = (read_text(config.key_file) if config.key_file else os.environ.get("OPENAI_API_KEY", "")).strip()
    if not api_key and (config.key_file or _resolve_base_url(config) == OPENAI_BASE_URL):
        raise InputError("there is no API key", hint=["set OPENAI_API_KEY or ", Option("key_file")])
    if not re.fullmatch(r"[!-~]*", api_key):
        raise InputError("the API key must consist of printable ASCII characters, without spaces")
    return SecretStr(api_key or "none")  # the SDK requires a key even if the server does not


def resolve_output_dataset(config: AnnotateConfig, store: Store) -> str:
    """Return `name/split`. The default name includes the annotator, so a free run never replaces a paid one."""
    source_name, _, split = config.dataset.partition("/")
    name_parts = [source_name]
    if config.objects != GROUND_TRUTH_OBJECT_SET:
        name_parts.append(config.objects)
    if config.recipe == "paper":
        name_parts.append("paper")
    annotator_name = RULE_BASED_ANNOTATOR
    if config.model:
        annotator_name = re.sub(r"[^\w.]+", "-", config.model.rstrip("/").rpartition("/")[2])
    default_name = "-".join([*name_parts, "by", annotator_name])[:_MAX_NAME_LENGTH]
    dataset = f"{validate_name(config.name or default_name)}/{split}"

    if source_origin := store.get_origin(config.dataset):
        raise InputError(f"{config.dataset} is already annotated; its source is {source_origin.dataset}")
    if dataset in store.list_datasets():
        origin = store.get_origin(dataset)
        if not origin or (origin.dataset, origin.labelled_by) != (config.dataset, config.model or RULE_BASED_ANNOTATOR):
            raise InputError(
                f"{dataset} already exists, with a different source or annotator",
                hint=["choose another ", Option("name")],
            )
    return dataset


def create_scene_chunks(config: AnnotateConfig, store: Store, examples: list[Example]) -> list[SceneChunk]:
    """Validate `examples` and group them by scene, in chunks of at most `MAX_EXAMPLES_PER_CHUNK`."""
    examples_by_scene = defaultdict(list)
    for example in examples:
        if example.task != "ground":
            raise InputError(f"{config.dataset} cannot be annotated, since it is not a single-target grounding dataset")
        examples_by_scene[example.scene_id].append(example)
    scenes = store.read_scenes(GROUND_TRUTH_OBJECT_SET, examples_by_scene)
    for example in examples:
        validate_example(config.dataset, example, scenes)
    proposals = {} if config.objects == GROUND_TRUTH_OBJECT_SET else store.read_candidate_scenes(config.objects, scenes)
    for scene in (*scenes.values(), *proposals.values()):
        if len(scene) > MAX_OBJECTS_PER_SCENE:
            raise InputError(
                f"{scene.name} has {len(scene):,} objects, and the limit for annotation is {MAX_OBJECTS_PER_SCENE}"
            )
    captures = store.read_captures(scenes, config.frames)
    if (config.model or config.frames) and not any(capture.has_frames for capture in captures.values()):
        scene_id = next(iter(examples_by_scene))
        paths = f"{scene_id}.sens or {scene_id}/color/"
        raise InputError(
            [
                f"no scene of {config.dataset} has frames, such as {paths} in its scan directory or in ",
                Option("frames"),
            ],
            hint="only the geometric annotator works without them",
        )
    return [
        SceneChunk(capture=captures[scene_id], proposals=proposals.get(scene_id), examples=list(chunk_examples))
        for scene_id, scene_examples in examples_by_scene.items()
        for chunk_examples in batched(scene_examples, MAX_EXAMPLES_PER_CHUNK, strict=False)
    ]


def _resolve_base_url(config: AnnotateConfig) -> str:
    base_url = (config.base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI_BASE_URL).strip().rstrip("/")
    if re.search(r"[@?#]", base_url):  # the URL appears in messages and reports, so it must contain no secret
        raise InputError(
            "must contain no password, query or fragment",
            field="base_url",
            hint=["pass the API key in OPENAI_API_KEY or ", Option("key_file")],
        )
    try:
        url_parts = urlsplit(base_url)
        if url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0:
            return base_url
    except ValueError:
        pass
    raise InputError(f"must be a URL such as http://127.0.0.1:8080/v1, not {base_url!r}", field="base_url")
