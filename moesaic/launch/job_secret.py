"""The secret that admits a peer to the control sockets, where no launcher can hand out a random one."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from moesaic.config.errors import ConfigError

SECRET_VARIABLE = "MOESAIC_JOB_SECRET"
SECRET_FILE = "~/.moesaic/job-secret"
SET_IT = f"{SECRET_VARIABLE} to one value on every node, such as the output of `openssl rand -hex 16`"
SHARE_IT = f"Unless the nodes share {SECRET_FILE}, set {SET_IT}."


def new_secret() -> str:
    return secrets.token_hex(16)


def given_secret() -> str:
    return os.environ.get(SECRET_VARIABLE, "").strip()


def standing_secret() -> str:
    """The one given, or else the user's own file, which nodes with one home folder all read."""
    return given_secret() or _read_or_make(Path(os.path.expanduser(SECRET_FILE)))


def _read_or_make(path: Path) -> str:
    try:
        if not path.exists():
            _make(path)
        secret, mode = path.read_text("utf-8-sig").strip(), path.stat().st_mode
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"The ranks need a secret, and {path} cannot hold one: {error}. Set {SET_IT}.") from None
    if not secret:
        raise ConfigError(f"{path} is empty. Delete it, or set {SET_IT}.")
    if mode & 0o077:
        raise ConfigError(f"Other users can open {path}. Run `chmod 600` on it, or set {SET_IT}.")
    return secret


def _make(path: Path) -> None:
    """All ranks try at once. A link is atomic, on NFS too, so one wins and none reads half a file."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(new_secret(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
