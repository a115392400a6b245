"""List and download Hugging Face checkpoints, addressed as `hf://owner/repo[@revision]/glob`."""

from __future__ import annotations

import contextlib
import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from rebatch.errors import ModelError, SurroundingsError, UsageError

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?")


@dataclass(frozen=True)
class HubFile:
    repo: str
    commit: str
    path: str
    size: int


def _client() -> Any:
    try:
        import huggingface_hub
    except ModuleNotFoundError as error:
        raise UsageError(
            "hf:// checkpoints need huggingface_hub. Install rebatch with its `hub` extra."
        ) from error
    return huggingface_hub


@contextlib.contextmanager
def _hub_errors(about: str) -> Iterator[None]:
    """Turn the errors of a request for `about` into rebatch's own."""
    _client()
    from huggingface_hub import errors

    try:
        yield
    except (
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.RemoteEntryNotFoundError,
    ) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(
            f"The hub has no {about}, or it is private ({reason}). Check the name and HF_TOKEN."
        ) from error
    except Exception as error:  # the HTTP library's errors share no base class with the hub's
        raise SurroundingsError(f"Cannot reach the hub for {about}: {error}") from error


def resolve(address: str) -> list[HubFile]:
    """List the models that an address matches at its revision's commit, without downloading."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise UsageError(
            f"checkpoints: {address!r} is not of the form hf://owner/repo[@revision]/glob."
        )
    repo, revision, pattern = parts[1], parts[2] and unquote(parts[2]), (parts[3] or "").strip("/")
    with _hub_errors(address):
        info = _client().HfApi().model_info(repo, revision=revision, files_metadata=True)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def matches(name: str) -> bool:
        path = PurePosixPath(name)
        if path.suffix.lower() != ".onnx":
            return False
        is_listed = fnmatch.fnmatchcase(name, pattern) or str(path.parent) == (pattern or ".")
        return name == pattern or is_listed

    found = [
        HubFile(
            repo,
            info.sha,
            name,
            sum(size for other, size in sizes.items() if other.startswith(name)),
        )
        for name in sorted(filter(matches, sizes))
    ]
    if not found:
        raise ModelError(f"{address} matches no .onnx file in the repository. Check the pattern.")
    return found


def fetch(file: HubFile) -> Path:
    """Download a model and the data files that it names into the hub's cache."""
    # Imported here because planning uses this module too, and must not import onnx.
    from rebatch.files.load import data_locations

    def download(name: str) -> Path:
        with _hub_errors(f"{file.repo}/{name}"):
            return Path(_client().hf_hub_download(file.repo, name, revision=file.commit))

    path = download(file.path)
    for location in data_locations(path):
        download(str(PurePosixPath(file.path).parent / location))
    return path
