"""HTTP routes of the review page, served on the loopback interface."""

import re
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from starlette.background import BackgroundTask

from renalkit.cohort.summary import INDEX_NAME
from renalkit.pipeline.result_files import OVERLAY_NAME, PAGE_NAME
from renalkit.report import page
from renalkit.server.credentials import Credentials, load_token
from renalkit.server.middleware import RequestGuardMiddleware, Routes, open_listener, run_server
from renalkit.server.review.cohort_session import RESULTS_HINT, CohortSession
from renalkit.server.review.request_schema import Action, OutOfDateError, UnconfirmedError
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError, escape_unencodable_output
from renalkit.utils.output_manifest import get_user_name

PACKAGE_DIR = Path(__file__).parent
STATIC_FILES = {path.name: path for path in (*(PACKAGE_DIR / "static").iterdir(), *page.STATIC_DIR.iterdir())}
ROUTE_PATTERN = re.compile(
    r"GET /(|static/\w+\.\w+|worklist|results/index\.html|results/[^/]+/(report\.html|overlay\.png))"
    r"|GET /cases/[^/]+/(pictures|view|visit)|POST /(export|cases/[^/]+/(action|prepare|leave))"
)
SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
# `mimetypes` consults the Windows registry, which can map .js to text/plain. Browsers then refuse a module script.
MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".png": "image/png"}


def review_results(folder: PathLike, port: int = 8700) -> None:
    """Serve the review page for the cohort or case results in `folder` on 127.0.0.1:`port`, until interrupted."""
    if not Path(folder).is_dir():
        raise InputError(f"{folder}: no such directory. {RESULTS_HINT}")
    listener, cohort = open_listener("127.0.0.1", port), CohortSession(Path(folder).resolve())
    escape_unencodable_output()
    credentials = Credentials(load_token(cohort.directory))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/{credentials.token}"
    print(f"Review {folder} at {url}\nPress Ctrl+C when you are done.", flush=True)
    run_server(RequestGuardMiddleware(create_app(cohort), Routes(ROUTE_PATTERN), credentials, cohort.close), listener)


def create_app(cohort: CohortSession) -> FastAPI:
    """Return the FastAPI application for `cohort`, without the request guard."""
    api = FastAPI(openapi_url=None)
    api.add_exception_handler(InputError, lambda _, error: JSONResponse({"detail": str(error)}, 400))
    api.add_exception_handler(OutOfDateError, lambda _, error: JSONResponse({"detail": str(error)}, 409))
    api.add_exception_handler(UnconfirmedError, lambda _, error: JSONResponse({"detail": str(error)}, 428))
    api.add_exception_handler(RequestValidationError, _handle_validation_error)

    def serve_file(path: Path | None) -> FileResponse:
        if path is None or not path.is_file():
            raise HTTPException(404, "There is no such file.")
        return FileResponse(path, headers={"Cache-Control": "no-cache"}, media_type=MEDIA_TYPES[path.suffix])

    @api.get("/")
    def get_home_page() -> HTMLResponse:
        template = page.templates.from_string((PACKAGE_DIR / "review.html").read_text("utf-8"))
        html = template.render(title=cohort.directory.name, reader=get_user_name())
        return HTMLResponse(html, headers={"Content-Security-Policy": SECURITY_POLICY})

    @api.get("/static/{name}")
    def get_static_file(name: str) -> FileResponse:
        return serve_file(STATIC_FILES.get(name))

    @api.get("/worklist")
    def get_worklist() -> JSONResponse:
        return JSONResponse(cohort.get_worklist())

    @api.get(f"/results/{INDEX_NAME}")
    def get_index_page() -> FileResponse:
        cohort.write_tables()
        return serve_file(cohort.directory / INDEX_NAME)

    @api.get("/results/{key}/{name}")
    def get_result_file(key: str, name: str) -> FileResponse:
        path = cohort.get_case_path(key)
        if name == PAGE_NAME:
            cohort.write_report(key)
        return serve_file(path / name if name in (PAGE_NAME, OVERLAY_NAME) else None)

    @api.get("/cases/{key}/pictures")
    def get_slice_images(key: str, whole: bool = False) -> JSONResponse:
        return JSONResponse(cohort.open_case(key).get_slice_images(whole))

    @api.get("/cases/{key}/view")
    def get_view(key: str, whole: bool = False, complete: bool = False) -> JSONResponse:
        return JSONResponse(cohort.open_case(key).get_view(whole, complete=complete))

    @api.get("/cases/{key}/visit")
    def get_aligned_visit(key: str, other: str, whole: bool = False) -> JSONResponse:
        cohort.get_case_path(key)
        cohort.write_report(key)
        return JSONResponse(cohort.open_case(key).get_aligned_visit(cohort.get_case_path(other), whole))

    @api.post("/cases/{key}/prepare")
    def prepare_case(key: str) -> None:
        cohort.open_case(key).preload_outline_model()

    @api.post("/cases/{key}/action")
    def apply_action(key: str, request: Action, whole: bool = False) -> JSONResponse:
        (case := cohort.open_case(key)).apply_action(request)
        if request.action in ("accept", "reject"):
            return JSONResponse({}, background=BackgroundTask(cohort.schedule_write, key))
        return JSONResponse(case.get_view(whole))

    @api.post("/cases/{key}/leave")
    def leave_case(key: str) -> None:
        cohort.get_case_path(key)
        cohort.schedule_write(key)

    api.post("/export")(cohort.export_accepted_masks)
    return api


def _handle_validation_error(_: Any, error: Any) -> JSONResponse:
    """Return a 400 response that describes the first validation error."""
    first_error = error.errors()[0]
    return JSONResponse({"detail": f"Invalid request field {first_error['loc'][-1]}: {first_error['msg']}."}, 400)
