"""Start and stop the server. `gevlm serve` calls `serving`."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from dataclasses import asdict

from gevlm.distributed.session import is_local_session, is_on_cluster, open_ray_session
from gevlm.errors import GevlmError, InputError, Option
from gevlm.models.builtin_assembly import fetch_model_location
from gevlm.progress import log_message
from serve_app.config import (
    API_KEY_VARIABLE,
    DIRECT_INGRESS_ENVIRONMENT,
    LOW_IDLE_ENVIRONMENT,
    LOW_OVERHEAD_ENVIRONMENT,
    ServeConfig,
    validate_model_and_store,
)
from serve_app.network import Address, is_loopback

APPLICATION_NAME = "gevlm"


@contextlib.contextmanager
def serving(config: ServeConfig, host: str = "127.0.0.1", port: int = 8000) -> Iterator[str]:
    """Deploy the application, yield its URL, and remove it on exit. With `port=0`, use any free port."""
    if not (config.read_api_key_hash() or is_loopback(host) or config.no_key):
        raise InputError(
            [Option("host", host), " is not a loopback address, so it requires an API key"],
            hint=[f"set {API_KEY_VARIABLE}, or pass ", Option("key_file"), " or ", Option("no_key")],
        )
    validate_model_and_store(config)
    if not is_on_cluster():
        fetch_model_location(config.model)  # so that a download's progress and errors are not hidden in a replica
    # Serve's controller has no runtime environment, so it must inherit these variables from the session.
    with open_ray_session(LOW_OVERHEAD_ENVIRONMENT | DIRECT_INGRESS_ENVIRONMENT | LOW_IDLE_ENVIRONMENT):
        from ray import serve
        from ray.serve.exceptions import RayServeException

        from serve_app.app import QUIET_LOGGING_CONFIG, build_application

        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        # Before `serve.start`, `serve.status` could use a cached handle to the controller of an earlier local session.
        serve_was_running = not is_local_session() and bool(serve.status().proxies)
        address = Address(host=host, port=port)
        if serve_was_running:
            _validate_not_deployed()
            _validate_proxy_address(address)
        else:
            address = _resolve_free_address(address)
        uses_direct_ingress = is_local_session() and DIRECT_INGRESS_ENVIRONMENT.items() <= os.environ.items()
        application = build_application(config, address if uses_direct_ingress else None)
        # Serve starts a proxy even with direct ingress.
        proxy_address = _resolve_free_address(Address(host="127.0.0.1", port=0)) if uses_direct_ingress else address
        serve.start(http_options=asdict(proxy_address), logging_config=QUIET_LOGGING_CONFIG)
        _validate_not_deployed()  # again, because acquiring nodes can take minutes
        deployment_time = None
        try:
            try:
                serve.run(application, name=APPLICATION_NAME)
            except (RuntimeError, RayServeException) as error:
                raise GevlmError(f"the server did not start: {_describe_deployment_failure(error)}") from error
            deployment_time = _get_deployment_time()
            yield address.to_url()
        finally:
            # `ray job stop` kills this process 3 seconds after SIGTERM, so each branch is one call to the controller.
            if deployment_time not in (None, _get_deployment_time()):
                log_message(
                    f"The application {APPLICATION_NAME} was replaced by another deployment, which is left running"
                )
            elif is_local_session() or serve_was_running or serve.status().applications.keys() - {APPLICATION_NAME}:
                serve.delete(APPLICATION_NAME)  # drains requests in flight
            else:
                serve.shutdown()  # a running Serve would ignore the next job's host and port


def _get_deployment_time() -> float | None:
    """Return the Unix time of the application's last deployment, or None if it is not deployed."""
    from ray import serve

    status = serve.status().applications.get(APPLICATION_NAME)
    return status.last_deployed_time_s if status else None


def _describe_deployment_failure(error: Exception) -> str:
    """Return the last line of the failed deployment's traceback. `error` itself only names the deployment."""
    from ray import serve

    application = serve.status().applications.get(APPLICATION_NAME)
    deployments = application.deployments.values() if application else []
    messages = [deployment.message for deployment in deployments if deployment.status == "DEPLOY_FAILED"]
    return (next(filter(None, messages), None) or str(error)).strip().splitlines()[-1]


def _validate_not_deployed() -> None:
    if _get_deployment_time() is not None:
        raise InputError(
            f"the cluster already has a Serve application named {APPLICATION_NAME}",
            hint="stop the job that runs it, or remove it with `serve shutdown`",
        )


def _validate_proxy_address(address: Address) -> None:
    """Raise unless `address` accepts connections. A running Serve keeps its HTTP address, and only logs a warning."""
    try:
        socket.create_connection((address.host, address.port), timeout=10).close()
    except OSError, OverflowError:
        raise InputError(
            f"Ray Serve is already running on the cluster, but not at {address.host}, port {address.port}",
            hint=["pass its ", Option("host"), " and ", Option("port"), ", or stop it with `serve shutdown`"],
        ) from None


def _resolve_free_address(address: Address) -> Address:
    """Return `address` with port 0 replaced by a free port, or raise `InputError` if it cannot be bound."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        with socket.create_server((address.host, address.port), family=family) as listener:
            return Address(host=address.host, port=listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on {address.host}, port {address.port} ({error})",
            hint=["choose another ", Option("host"), " or ", Option("port")],
        ) from None
