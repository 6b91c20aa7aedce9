"""The allowed routes, and validation of the names in a request before MONAI Label uses them in file paths."""

import json
import re
from pathlib import Path
from typing import Any

from fastapi import HTTPException, Request
from monailabel.endpoints.user.auth import User, from_token
from monailabel.interfaces.utils.app import app_instance
from starlette.datastructures import UploadFile

from renalkit.server.middleware import Routes
from renalkit.utils.errors import InputError, require

IMAGE_SUFFIXES = (".nii.gz", ".nii", ".nrrd")
RESERVED_KEYS = {"image", "label", "model", "session", "strategy"}  # MONAI Label would let `params` overwrite these.
MAX_NAME_BYTES = 150  # Of an upload's file name or a tag, in UTF-8.
SESSION_ID_PATTERN = r"[0-9a-f-]{36}"
UPLOAD_ROUTES = re.compile(r"POST /infer/\w+|PUT /(datastore/(image|label)?|session/)")
UNAUTHENTICATED_ROUTES = re.compile(r"GET /auth/|POST /auth/token")
# The omitted routes proxy to other hosts, expose files or logs, delete studies, or run batch jobs.
STANDARD_ROUTES = re.compile(
    r"GET /(results/([^/]+/report\.html)?|info/?|auth/token/valid)"
    r"|(GET|HEAD) /datastore(/|/image|/label|/image/info|/label/info)?"
    rf"|POST /(activelearning/\w+|train/\w*)|(GET|DELETE) /(train/|session/{SESSION_ID_PATTERN})"
)
ROUTES = Routes(STANDARD_ROUTES, UPLOAD_ROUTES, UNAUTHENTICATED_ROUTES)


def parse_json_object(text: Any) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError("The request's params are not a JSON object. Send {} if there are none.")
    return content


def require_safe_name(field_name: str, name: str) -> None:
    """Raise InputError unless `name` is printable, within MAX_NAME_BYTES, and has no slash or leading dot."""
    is_safe = name.isprintable() and re.fullmatch(r"[^./\\][^/\\]*", name) and len(name.encode()) <= MAX_NAME_BYTES
    allowed = "a short name with no slash, that does not start with a dot"
    require(bool(is_safe), field_name, name[:MAX_NAME_BYTES], allowed)


async def validate_request(request: Request) -> User:
    """Validate the request's uploads, params and query, and return MONAI Label's default user."""
    app, query, path = app_instance(), request.query_params, request.url.path
    form = await request.form()
    uploads = [(field_name, value) for field_name, value in form.multi_items() if isinstance(value, UploadFile)]
    has_image_upload = "file" in dict(uploads)
    require(len(form.getlist("files")) < 2, "files", "several", "one file")
    for _, upload in uploads:
        name = Path(upload.filename or "").name
        require_safe_name("An upload's name", name.rpartition("\\")[2])
        is_image_name = name.endswith(IMAGE_SUFFIXES) and name.isprintable()
        require(is_image_name, "An upload's name", name, "a .nii.gz, .nii or .nrrd file")
    params_json = await request.body() if path.startswith("/activelearning") else form.get("params")
    params = parse_json_object(params_json or "{}")
    if path.startswith(("/infer", "/activelearning")) and (reserved_keys := sorted(RESERVED_KEYS & params.keys())):
        remedy = "Name the study and the model in the URL, or upload a file."
        raise InputError(f"params may not set {reserved_keys[0]!r}. {remedy}")
    require(query.get("output") != "dicom_seg", "output", "dicom_seg", "image, json or all")
    require(query.get("uncompress", "false").lower() in ("false", "0"), "uncompress", "true", "false")
    if query.get("tag"):
        require_safe_name("tag", query["tag"])
    if path.startswith("/session"):
        app.cleanup_sessions()
    elif session_id := query.get("session_id"):
        if not re.fullmatch(SESSION_ID_PATTERN, session_id) or app.sessions().get_session(session_id) is None:
            raise HTTPException(404, "There is no such session. Upload the image again.")
        require(not has_image_upload, "file", "given", "left out when there is a session")
    elif path.startswith("/infer") and not has_image_upload:
        app.datastore().get_source_path(app.datastore().resolve_study_id(query.get("image", ""), params))
    return from_token("")
