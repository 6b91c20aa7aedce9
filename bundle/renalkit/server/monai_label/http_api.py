"""MONAI Label's FastAPI application, extended with the renalkit app, request guards and training routes."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Form, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse
from monailabel.app import app as api
from monailabel.config import settings
from monailabel.endpoints.user.auth import get_current_user
from monailabel.interfaces.utils.app import apps

from renalkit.pipeline.model_registry import SEGMENTER_NAMES
from renalkit.server.credentials import Credentials
from renalkit.server.middleware import AUTHORIZED_KEY, RequestGuardMiddleware
from renalkit.server.monai_label.app import RenalkitApp
from renalkit.server.monai_label.request_validation import ROUTES, parse_json_object, validate_request
from renalkit.utils.errors import InputError


def build_server(
    studies_dir: Path, output_dir: Path, model_paths: dict[str, str | None], credentials: Credentials
) -> RequestGuardMiddleware:
    """Create and warm up the app, and return the guarded ASGI application.

    Args:
        studies_dir: Directory of the studies.
        output_dir: Directory for results and trained models.
        model_paths: Model file by task name. None selects the last promoted model, or else the bundled one.
        credentials: The secrets that a client must present.
    """
    app = RenalkitApp(studies_dir, output_dir, model_paths)
    app.warm_up()
    apps[f"{settings.MONAI_LABEL_APP_DIR}{settings.MONAI_LABEL_STUDIES}"] = app
    api.user_middleware.clear()
    # Every route resolves `get_current_user` after its form is parsed, so the override can validate the form.
    api.dependency_overrides[get_current_user] = validate_request
    api.add_exception_handler(InputError, lambda _, error: JSONResponse({"detail": app.remove_paths(str(error))}, 400))
    api.router.routes[:0] = _build_router(app, credentials).routes
    return RequestGuardMiddleware(api, ROUTES, credentials, on_shutdown=app.training.stop_training)


def _build_router(app: RenalkitApp, credentials: Credentials) -> APIRouter:
    """Return the /results routes and replacements for MONAI Label's /train and /auth.

    MONAI Label's /train starts a process from client-supplied settings, and its /auth requires a Keycloak server.
    """
    router = APIRouter()
    router.delete("/train/")(app.training.stop_training)
    router.get("/results/", response_class=HTMLResponse)(app.results.render_index)
    router.get("/results/{name}/report.html", response_class=HTMLResponse)(app.results.read_page)

    @router.get("/train/")
    def get_training_status(check_if_running: bool = False) -> Any:
        if app.training.task is None or (check_if_running and not app.training.is_running):
            raise HTTPException(404, "No training is running.")
        return app.training.get_status()

    @router.post("/train/{model}")
    async def start_training(model: str, request: Request) -> Any:
        if app.training.is_running:
            raise HTTPException(429, "Training is already running. Stop it, or wait.")
        return app.training.start_training(model, parse_json_object(await request.body() or "{}"))

    @router.post("/train/")
    def reject_unnamed_training() -> None:
        raise InputError(f"Name the model to train: {', '.join(f'/train/{name}' for name in SEGMENTER_NAMES)}.")

    @router.get("/auth/")
    @router.get("/auth/token/valid")
    def get_auth_status(request: Request) -> Any:
        return {"enabled": not request.scope[AUTHORIZED_KEY]}  # If true, Slicer's plugin asks for a password.

    @router.post("/auth/token")
    def log_in(password: Annotated[str, Form()] = "") -> Any:
        if not credentials.accepts(password):
            raise HTTPException(401, "The password must be the token in the server's address, or its RENALKIT_TOKEN.")
        return {"access_token": password, "token_type": "Bearer"}

    return router
