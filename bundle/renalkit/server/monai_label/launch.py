"""Start MONAI Label's server with the renalkit app."""

import contextlib
import importlib.util
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

from renalkit.server.credentials import Credentials, load_token
from renalkit.server.middleware import LOOPBACK_HOSTS, open_listener, run_server
from renalkit.utils.errors import InputError

MIN_TOKEN_LENGTH = 16


def serve(
    studies: str, port: int = 8000, host: str = "127.0.0.1", out: str | None = None, **model_paths: str | None
) -> None:
    """Run the MONAI Label server until interrupted.

    Args:
        studies: Directory of the studies. It must be writable.
        port: TCP port, or 0 for any free port.
        host: Address to listen on. A non-loopback address requires the RENALKIT_TOKEN environment variable.
        out: Directory for results and trained models. Defaults to `.renalkit` in `studies`.
        **model_paths: Model file by task name. Each defaults to the last promoted model, or else the bundled one.
    """
    studies_dir, password = Path(studies).resolve(), os.environ.get("RENALKIT_TOKEN") or None
    if not studies_dir.is_dir():
        raise InputError(f"{studies}: no such directory. Give the directory that holds the studies.")
    if (host not in LOOPBACK_HOSTS or password) and len(password or "") < MIN_TOKEN_LENGTH:
        raise InputError(
            f"To serve on {host}, set RENALKIT_TOKEN to a secret of {MIN_TOKEN_LENGTH} characters or more."
        )
    if importlib.util.find_spec("monailabel") is None:
        raise InputError("MONAI Label is not installed. Run ./setup.sh, or see docs/monai-label.md.")
    listener = open_listener(host, port)
    output_dir = Path(out).resolve() if out else studies_dir / ".renalkit"
    _configure_environment(studies_dir, output_dir)
    register_legacy_pydicom_module()

    # MONAI Label prints its default CORS setting on import, but RequestGuardMiddleware replaces that setting.
    with contextlib.redirect_stdout(io.StringIO()):
        from renalkit.server.monai_label.http_api import build_server

    credentials = Credentials(load_token(output_dir), password)
    server = build_server(studies_dir, output_dir, model_paths, credentials)
    url = f"http://{host}:{listener.getsockname()[1]}/{credentials.token}"
    print(f"Serving {studies_dir} at {url}\nEach study's numbers and flags are at {url}/results/", flush=True)
    run_server(server, listener)


def register_legacy_pydicom_module() -> None:
    """Alias `pydicom._storage_sopclass_uids` to `pydicom.uid`, into which pydicom 3 merged it.

    MONAI Label 0.8.5 imports pydicom-seg, which imports the old module. Remove this function, and pydicom-seg from
    setup.sh, once a MONAI Label release no longer imports pydicom-seg.
    """
    import pydicom.uid

    sys.modules.setdefault("pydicom._storage_sopclass_uids", pydicom.uid)


def _configure_environment(studies_dir: Path, output_dir: Path) -> None:
    """Set MONAI Label's environment variables, and point `tempfile.tempdir` at an empty directory in `output_dir`.

    MONAI Label reads its settings from the environment on import, and stores uploads in the temporary directory.
    """
    upload_dir = output_dir / "renalkit_uploads"
    shutil.rmtree(upload_dir, ignore_errors=True)
    try:
        upload_dir.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{output_dir}: cannot write here ({error.strerror}). Choose another --out.") from error
    tempfile.tempdir = str(upload_dir)
    settings: dict[str, object] = {"APP_DIR": output_dir, "STUDIES": studies_dir, "API_STR": "", "AUTH_ENABLE": False}
    settings |= {"SESSIONS": True, "SESSION_PATH": upload_dir / "sessions", "AUTO_UPDATE_SCORING": False}
    os.environ.update({f"MONAI_LABEL_{name}": str(value) for name, value in settings.items()})
