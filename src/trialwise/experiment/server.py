"""Serves an experiment over HTTP, and saves each trial on receipt."""

import ipaddress
import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from trialwise.core.errors import TrialwiseError, require_count, require_extra
from trialwise.core.option_syntax import format_option
from trialwise.experiment.records import BadRequestError, ConflictError, TrialStore
from trialwise.experiment.settings import read_settings
from trialwise.experiment.site import Site, read_local_jspsych

MAX_REQUEST_BYTES = 16_384
_MIME_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def create_app(store: TrialStore, trusted_hosts: list[str] | None) -> Any:
    """It serves only from memory, so no URL maps to a file on disk."""
    import flask

    site = store.site
    files, get_script = site.render_files(), lru_cache(maxsize=32)(site.render_script)
    app = flask.Flask(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES, TRUSTED_HOSTS=trusted_hosts)

    def get_fields(*names: str) -> list[Any]:
        """Accepts only JSON, which a cross-origin page cannot post (CSRF protection)."""
        if not isinstance(body := flask.request.get_json(), dict):
            raise BadRequestError
        return [body.get(name) for name in names]

    def create_response(content: bytes, suffix: str) -> flask.Response:
        return flask.Response(
            content, mimetype=_MIME_TYPES[suffix], headers={"Cache-Control": "no-cache"}
        )

    @app.get("/", defaults={"name": "index.html"})
    @app.get("/<name>")
    def get_file(name: str) -> flask.Response:
        return (
            create_response(files[name], Path(name).suffix) if name in files else flask.abort(404)
        )

    @app.get(f"/schedules/<int(min=1, max={site.settings.schedules}):number>.js")
    def get_schedule(number: int) -> flask.Response:
        return create_response(get_script(number), ".js")

    @app.post("/start")
    def post_start() -> dict[str, Any]:
        return store.open_session(*get_fields("participant", "token", "schedule"))

    @app.post("/trial")
    def post_trial() -> dict[str, int]:
        if get_fields("identity") != [site.identity]:  # a stale page of another experiment
            raise BadRequestError
        store.append_trial(*get_fields("participant", "token", "index", "row"))
        return {}

    for error_type, status in ((BadRequestError, 400), (RecursionError, 400), (ConflictError, 409)):
        app.register_error_handler(error_type, lambda _, status=status: ({}, status))

    @app.errorhandler(OSError)
    @app.errorhandler(TrialwiseError)
    def handle_save_error(error: Exception) -> tuple[dict[str, int], int]:
        app.logger.error("Cannot save: %s. The browser keeps its trials, and tries again.", error)
        return {}, 503

    app.url_map.redirect_defaults = False
    return app


def serve_experiment(
    task: str,
    out: str | os.PathLike[str],
    *,
    file: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    jspsych: str | os.PathLike[str] | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    announce: Callable[[str], object] = print,
) -> None:
    """Serve "reversal" or "two-step" until interrupted, and save participants' trials in `out`.

    `announce` is called with the URL. The other arguments are those of `export_experiment`.
    """
    require_extra("experiment", "Serving an experiment", ["flask", "waitress"])
    import waitress

    require_count("port", port, 0, 65_535)
    validated_settings = read_settings(task, file, settings)
    site = Site(
        validated_settings, None if jspsych is None else read_local_jspsych(jspsych), is_served=True
    )
    store = TrialStore(site, Path(out).expanduser())
    host = "127.0.0.1" if host == "localhost" else host
    try:
        is_local = ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        raise TrialwiseError(
            f"host must be an IPv4 address such as 127.0.0.1, not '{host}'."
        ) from None
    app = create_app(store, ["localhost", host] if is_local else None)
    try:
        server = waitress.create_server(
            app, host=host, port=port, max_request_body_size=MAX_REQUEST_BYTES
        )
    except OSError as error:
        raise TrialwiseError(
            f"Cannot use port {port}: {error.strerror}. Choose a {format_option('port')}."
        ) from None
    try:
        store.prepare_directory()
        announce(f"http://{host}:{server.effective_port}/")
        server.run()
    finally:
        server.close()
