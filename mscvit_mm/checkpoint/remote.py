"""Checkpoints that are named by an `https://` or `hf://` address."""

import functools
import hashlib
import re
import sys
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import torch

from mscvit_mm.utils.errors import UserError

_HUB_PATTERN = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.+))?/?")
_DEFAULT_FILE = "model.pth"


def is_address(reference: object) -> bool:
    """Return whether a checkpoint's reference is an address, and not a path."""
    return isinstance(reference, str) and reference.startswith(("https://", "hf://"))


def is_checkpoint(reference: str) -> bool:
    """Return whether a command-line argument names a checkpoint, and not a config or an image."""
    return reference.endswith(".pth") or is_address(reference)


def resolve_checkpoint(reference: str | Path) -> Path:
    """Return the local file of a path or an address, downloading it unless it is cached.

    Raises:
        UserError: If the download fails.
    """
    if not is_address(reference):
        return Path(reference).expanduser()
    try:
        return _download_file(str(reference))
    except Exception as error:  # From the hub, an HTTP library or the disk.
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise UserError(f"Cannot download {reference}: {reason}") from error


@functools.cache
def _download_file(address: str) -> Path:
    if address.startswith("hf://"):
        from huggingface_hub import hf_hub_download

        if not (match := _HUB_PATTERN.fullmatch(address)):
            raise ValueError("expected hf://OWNER/REPOSITORY[@REVISION][/FILE]")
        return Path(hf_hub_download(match[1], match[3] or _DEFAULT_FILE, revision=match[2]))
    # torch's own loader caches by the file name alone, and every run's model has the same name.
    digest = hashlib.sha256(address.encode()).hexdigest()[:16]
    name = PurePosixPath(urlsplit(address).path).name.strip(".") or _DEFAULT_FILE
    path = Path(torch.hub.get_dir(), "checkpoints", digest, name)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(address, str(path), progress=sys.stderr.isatty())
    return path
