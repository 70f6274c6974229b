"""The routes under /v1, which docs/serving.md describes. Their docstrings appear in the OpenAPI schema."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Security
from fastapi.security import HTTPBearer
from starlette.responses import PlainTextResponse, Response

from gevlm.errors import InputError
from serve_app.batching import CaptionTask, GroundingTask, QuestionDetectionTask, QuestionTask
from serve_app.clients import ModelClient, SceneRegistryClient
from serve_app.codec_worker import MAX_INLINE_BYTES, CodecWorker
from serve_app.model_summary import ModelSummary
from serve_app.node_metrics import scrape_node_metrics
from serve_app.openapi_examples import EXAMPLE_SCENE_ID, describe_file_body, describe_json_body
from serve_app.parsing import (
    ParsedQuery,
    ParsedUpload,
    describe_unknown_keys,
    parse_file_upload,
    parse_query,
    parse_table_upload,
)
from serve_app.rendering import render_table, render_view
from serve_app.schemas import (
    MAX_ID_CHARACTERS,
    AskRequest,
    AskResponse,
    CaptionRequest,
    ClassifyRequest,
    ClassifyResponse,
    ErrorResponse,
    FileOptions,
    GroundRequest,
    GroundResponse,
    SceneList,
    SceneTable,
    SceneView,
    StoredScene,
    TextResponse,
    UploadResponse,
)
from serve_app.serialized_scene import SerializedScene

_JSON_MEDIA_TYPE = re.compile(r"application/([\w.-]+\+)?json\s*(;|$)", re.IGNORECASE)
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {status: {"model": ErrorResponse} for status in ("4XX", 422, 503)}


@dataclass(frozen=True, kw_only=True)
class ApiContext:
    """The state that all routes share."""

    model: ModelClient
    scenes: SceneRegistryClient
    codec: CodecWorker
    model_summary: ModelSummary
    store_location: str | None

    async def parse_json[Parsed](self, request: Request, parse: Callable[..., Parsed], *arguments: Any) -> Parsed:
        """Return `parse(body, *arguments)`. FastAPI's own parsing would block the event loop on a large body."""
        # Any web page can post other media types to a loopback server, without a CORS preflight.
        if not _JSON_MEDIA_TYPE.match(request.headers.get("content-type", "")):
            raise InputError("send JSON, with `Content-Type: application/json`", field="body")
        if len(content := await request.body()) <= MAX_INLINE_BYTES:
            return parse(content, *arguments)
        return await self.codec.parse_body(parse, content, *arguments)

    async def resolve_scene(self, parsed: ParsedQuery) -> SerializedScene:
        return parsed.inline_scene or await self.scenes.get_scene(parsed.body.scene_id, parsed.body.frame)

    async def save_upload(self, scene_id: str, upload: ParsedUpload, if_none_match: str | None) -> UploadResponse:
        await self.scenes.put_scene(scene_id, upload.scene, overwrite=if_none_match != "*")
        object_count = upload.scene.object_count
        return UploadResponse(scene_id=scene_id, object_count=object_count, uploaded=True, notes=upload.notes)


async def _get_context(request: Request) -> ApiContext:
    return request.app.state.context


Context = Annotated[ApiContext, Depends(_get_context)]
SceneId = Annotated[
    str, Path(min_length=1, max_length=MAX_ID_CHARACTERS, openapi_examples={"example": {"value": EXAMPLE_SCENE_ID}})
]
IfNoneMatch = Annotated[str | None, Header(description="With `*`, respond with 412 if the scene has other content")]

# `HTTPBearer` only documents the API key. `RequestGuardMiddleware` verifies it.
v1_router = APIRouter(prefix="/v1", responses=_ERROR_RESPONSES, dependencies=[Security(HTTPBearer(auto_error=False))])


@v1_router.post("/ground", openapi_extra=describe_json_body(GroundRequest))
async def ground_text(request: Request, context: Context) -> GroundResponse:
    """Find the objects that `text` describes.

    `heading` is in degrees in the horizontal plane of the scene's file: from +x towards +y if `up` is z, and from +x
    towards -z if `up` is y.
    """
    parsed: ParsedQuery[GroundRequest] = await context.parse_json(request, parse_query, GroundRequest)
    task = GroundingTask(scene=await context.resolve_scene(parsed), query=parsed.body.to_query(), top=parsed.body.top)
    return GroundResponse(**dict(await context.model.run_task(task)), notes=parsed.notes)


@v1_router.post("/ask", openapi_extra=describe_json_body(AskRequest))
async def answer_question(request: Request, context: Context) -> AskResponse:
    """Answer a question about the scene."""
    parsed: ParsedQuery[AskRequest] = await context.parse_json(request, parse_query, AskRequest)
    task = QuestionTask(scene=await context.resolve_scene(parsed), query=parsed.body.to_query())
    return AskResponse(**dict(await context.model.run_task(task)), notes=parsed.notes)


@v1_router.post("/classify", openapi_extra=describe_json_body(ClassifyRequest))
async def classify_text(request: Request, context: Context) -> ClassifyResponse:
    """Return the route that suits `text`: `ask` for a question, and `ground` for a description or a command."""
    parsed: ParsedQuery[ClassifyRequest] = await context.parse_json(request, parse_query, ClassifyRequest)
    task = QuestionDetectionTask(scene=await context.resolve_scene(parsed), query=parsed.body.to_query())
    return ClassifyResponse(task="ask" if await context.model.run_task(task) else "ground", notes=parsed.notes)


@v1_router.post("/caption", openapi_extra=describe_json_body(CaptionRequest))
async def caption_object(request: Request, context: Context) -> TextResponse:
    """Generate a description of one object."""
    parsed: ParsedQuery[CaptionRequest] = await context.parse_json(request, parse_query, CaptionRequest)
    scene = await context.resolve_scene(parsed)
    try:
        scene.deserialize().get_object_index(parsed.body.object_id)
    except InputError as error:
        raise InputError(error.message, field="object_id", hint=error.hint) from None
    task = CaptionTask(scene=scene, object_id=parsed.body.object_id, viewpoint=parsed.body.to_viewpoint())
    return TextResponse(text=await context.model.run_task(task), notes=parsed.notes)


@v1_router.get("/model")
async def get_model(context: Context) -> ModelSummary:
    """Return the model's configuration, its capabilities and a summary of its training."""
    return context.model_summary


@v1_router.get("/metrics", response_class=PlainTextResponse)
def get_metrics() -> str:
    """Return this node's gevlm and Serve metrics, in Prometheus's text format."""
    return scrape_node_metrics()


@v1_router.get("/scenes")
async def list_scenes(context: Context) -> SceneList:
    """List the imported and uploaded scenes."""
    return SceneList(scenes=await context.scenes.list_scenes())


@v1_router.put("/scenes/{scene_id}", openapi_extra=describe_json_body(SceneTable))
async def put_scene(
    scene_id: SceneId, request: Request, context: Context, if_none_match: IfNoneMatch = None
) -> UploadResponse:
    """Create or replace a scene from JSON rows."""
    upload = await context.parse_json(request, parse_table_upload, scene_id)
    upload.notes.extend(describe_unknown_keys(request.query_params, (), "URL parameters"))
    return await context.save_upload(scene_id, upload, if_none_match)


@v1_router.put("/scenes/{scene_id}/file", openapi_extra=describe_file_body())
async def put_scene_file(
    scene_id: SceneId,
    request: Request,
    context: Context,
    options: Annotated[FileOptions, Query()],
    if_none_match: IfNoneMatch = None,
) -> UploadResponse:
    """Create or replace a scene from a scene file. `name` is the file's name, for format detection and messages."""
    # Always in the codec worker, because a small file may decompress to a large one.
    upload = await context.codec.parse_body(parse_file_upload, await request.body(), scene_id, options)
    upload.notes.extend(describe_unknown_keys(request.query_params, FileOptions.model_fields, "URL parameters"))
    return await context.save_upload(scene_id, upload, if_none_match)


@v1_router.get("/scenes/{scene_id}", response_model=StoredScene)
async def get_scene(scene_id: SceneId, context: Context) -> Response:
    """Return a scene's rows, in its original units and axes."""
    content = await context.codec.render_response(render_table, await context.scenes.get_scene(scene_id))
    return Response(content, media_type="application/json")


@v1_router.get("/scenes/{scene_id}/view", response_model=SceneView)
async def get_scene_view(scene_id: SceneId, context: Context) -> Response:
    """Return a scene's boxes, and a sample of its points if it has any."""
    scene = await context.scenes.get_scene(scene_id)
    is_uploaded = await context.scenes.is_uploaded(scene_id)
    content = await context.codec.render_response(render_view, scene, is_uploaded, context.store_location)
    return Response(content, media_type="application/json")


@v1_router.delete("/scenes/{scene_id}", status_code=204)
async def delete_scene(scene_id: SceneId, context: Context) -> None:
    """Delete an uploaded scene."""
    await context.scenes.delete_scene(scene_id)
