"""List and download Hugging Face checkpoints, addressed as `hf://owner/repo[@revision]/glob`."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from rebatch.errors import ModelError, RebatchError, SurroundingsError, UsageError
from rebatch.files import atomic

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class HubFile:
    repo: str
    commit: str
    path: str
    size: int


def _client() -> Any:
    try:
        import huggingface_hub.constants  # the package does not import this module by itself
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
    except errors.GatedRepoError as error:
        raise SurroundingsError(
            f"{about} is in a gated repository. Ask for access on its page, set HF_TOKEN, and run "
            "again."
        ) from error
    except errors.RepositoryNotFoundError as error:
        # The hub gives the same answer for a private repository as for one that does not exist.
        raise SurroundingsError(
            f"The hub has no repository for {about}, or it is private. Check the name and HF_TOKEN."
        ) from error
    except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(f"The hub has no {about} ({reason}). Check the name.") from error
    except Exception as error:  # the HTTP library's errors and the hub's have no common base
        raise SurroundingsError(f"Cannot reach the hub for {about}: {error}") from error


def _saved_listing(repo: str, commit: str) -> Path:
    """The hub's cache holds only the files that were fetched, so a listing is kept beside it."""
    return Path(_client().constants.HF_ASSETS_CACHE, "rebatch", repo, f"{commit}.json")


def _list_online(address: str, repo: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """The revision's commit, and the size of each file in it."""
    with _hub_errors(address):
        info = _client().HfApi().model_info(repo, revision=revision, files_metadata=True)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    with contextlib.suppress(OSError, RebatchError):  # a shared cache may be read-only
        atomic.write_text(_saved_listing(repo, info.sha), json.dumps(sizes))
    return info.sha, sizes


def _list_cached(address: str, repo: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """As `_list_online`. A cache that another program has filled has no saved listing."""
    if not revision or not _COMMIT.fullmatch(revision):
        raise SurroundingsError(
            f"HF_HUB_OFFLINE is set, so the commit of {address} cannot be looked up. Give all 40 "
            "characters of it, as in hf://owner/repo@commit/glob, or unset HF_HUB_OFFLINE."
        )
    with contextlib.suppress(OSError, ValueError):
        return revision, json.loads(_saved_listing(repo, revision).read_text())
    with _hub_errors(address):
        folder = Path(_client().snapshot_download(repo, revision=revision, allow_patterns=[]))
    files = (path for path in folder.rglob("*") if path.is_file())
    return revision, {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def resolve(address: str) -> list[HubFile]:
    """List the models that an address matches at its revision's commit, without downloading."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise UsageError(
            f"checkpoints: {address!r} is not of the form hf://owner/repo[@revision]/glob."
        )
    repo, revision, pattern = parts[1], parts[2] and unquote(parts[2]), (parts[3] or "").strip("/")
    is_offline = _client().constants.HF_HUB_OFFLINE
    commit, sizes = (_list_cached if is_offline else _list_online)(address, repo, revision)

    found = []
    for name in sorted(sizes):
        path = PurePosixPath(name)
        is_named = name == pattern or str(path.parent) == (pattern or ".")
        if path.suffix.lower() == ".onnx" and (is_named or fnmatch.fnmatchcase(name, pattern)):
            with_data = sum(size for other, size in sizes.items() if other.startswith(name))
            found.append(HubFile(repo, commit, name, with_data))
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
