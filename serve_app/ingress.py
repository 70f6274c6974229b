"""The ingress deployment: the FastAPI application, with its routes, static files and exception handlers."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from ray import serve
from ray.serve import metrics
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles

from gevlm.errors import InputError, format_validation_error
from gevlm.models.metadata import ModelMetadata
from serve_app.clients import ModelClient, SceneRegistryClient
from serve_app.codec_worker import CodecWorker
from serve_app.errors import HttpError
from serve_app.middleware import AuthenticationConfig, RequestGuardMiddleware
from serve_app.model_summary import summarize_metadata
from serve_app.network import Address
from serve_app.ray_compat import bind_direct_ingress, restrict_grpc_to_loopback
from serve_app.routes import ApiContext, v1_router
from serve_app.schemas import ErrorResponse, StatusResponse
from serve_app.uvicorn_compat import install_header_timeout

_VIEWER_DIRECTORY = Path(__file__).with_name("viewer")
_VIEWER_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
_LATENCY_BUCKET_SECONDS = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 20]


@serve.ingress()
class ApiIngress:
    def __init__(
        self,
        model_handle: DeploymentHandle,
        metadata: ModelMetadata,
        store_location: str | None,
        authentication: AuthenticationConfig,
        direct_address: Address | None,
        ingress_count: int,
    ) -> None:
        restrict_grpc_to_loopback()
        if direct_address:
            bind_direct_ingress(direct_address)
            install_header_timeout()
        self._context = ApiContext(
            model=ModelClient(model_handle, ingress_count),
            scenes=SceneRegistryClient(),
            codec=CodecWorker(),
            model_summary=summarize_metadata(metadata),
            store_location=store_location,
        )
        self._authentication = authentication
        self._latency_histogram = metrics.Histogram(
            "gevlm_request_seconds", "Latency of successful requests", _LATENCY_BUCKET_SECONDS, ("path",)
        )
        self._error_counter = metrics.Counter("gevlm_refusals", "Responses with an error status", ("status",))

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = FastAPIOffline(title="gevlm", version=version("gevlm"), redoc_url=None, redirect_slashes=False)
        app.state.context = self._context
        app.include_router(v1_router)
        app.mount("/viewer", StaticFiles(directory=_VIEWER_DIRECTORY))
        app.add_middleware(
            RequestGuardMiddleware, authentication=self._authentication, on_response=self._record_metrics
        )
        for error_type in (HttpError, InputError, RequestValidationError, HTTPException):
            app.add_exception_handler(error_type, _handle_error)

        @app.get("/", include_in_schema=False)
        async def get_viewer() -> Response:
            return FileResponse(_VIEWER_DIRECTORY / "index.html", headers=_VIEWER_HEADERS)

        @app.get("/health")
        async def check_health() -> StatusResponse:
            """Liveness probe: the ingress is running."""
            return StatusResponse(status="ok")

        @app.get("/ready", responses={503: {"model": ErrorResponse}})
        async def check_readiness() -> StatusResponse:
            """Readiness probe: the scene registry and a model replica respond."""
            await self._context.scenes.ping()
            await self._context.model.ping()
            return StatusResponse(status="ready")

        return app

    def _record_metrics(self, route: str, status: int, seconds: float) -> None:
        if status < 400:
            self._latency_histogram.observe(seconds, {"path": route})
        else:
            self._error_counter.inc(tags={"status": str(status)})


async def _handle_error(request: Request, error: Any) -> Response:
    match error:
        case HTTPException():
            response = HttpError(error.status_code, error.detail).to_response()
            response.headers.update(error.headers or {})
            return response
        case RequestValidationError():
            details = error.errors()[0]
            field_path = details["loc"][1:] or details["loc"]  # without the leading "query", "path" or "header"
            return HttpError(422, format_validation_error(details | {"loc": field_path})).to_response()
        case InputError():
            return HttpError.from_input_error(error).to_response()
        case _:
            return error.to_response()
