"""The secrets that restrict a server to the account that started it."""

import hmac
import os
import re
import secrets
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

TOKEN_BYTES = 16
TOKEN_PATTERN = re.compile(f"[0-9a-f]{{{2 * TOKEN_BYTES}}}")


class Credentials(NamedTuple):
    """`token` is part of the printed address. `password` is the user's RENALKIT_TOKEN, which is never printed."""

    token: str
    password: str | None = None

    def matches_token(self, candidate: str) -> bool:
        return hmac.compare_digest(candidate.encode(), self.token.encode())

    def accepts(self, candidate: str) -> bool:
        """Return whether `candidate` is the token or the password, in constant time."""
        return any(hmac.compare_digest(candidate.encode(), secret.encode()) for secret in filter(None, self))


def load_token(directory: Path) -> str:
    """Return this account's token for `directory`, which is stored there so that an address outlives a restart.

    If it cannot be stored in a file that only this account can access, the token is valid for this process only.
    """
    user_id = os.getuid() if hasattr(os, "getuid") else None  # On Windows, the file inherits the directory's ACL.
    path, new_token = directory / f".token-{user_id or 0}", secrets.token_hex(TOKEN_BYTES)
    with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as new_file:
        new_file.write(new_token.encode())
    with suppress(OSError), path.open("rb") as file:
        status, token = os.fstat(file.fileno()), file.read(2 * TOKEN_BYTES).decode(errors="replace")
        is_private = user_id is None or (status.st_uid == user_id and not stat.S_IMODE(status.st_mode) & 0o077)
        if is_private and TOKEN_PATTERN.fullmatch(token):
            return token
        path.unlink()  # Others may have read it, so it must not become valid again.
    return secrets.token_hex(TOKEN_BYTES)
