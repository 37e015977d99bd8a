"""Fetching files over HTTP, once, whole and checked."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from returnn_bridge.core.checks import import_extra, whole_number
from returnn_bridge.core.errors import ConfigError, DataError
from returnn_bridge.core.fingerprints import digest
from returnn_bridge.core.types import PathLike
from returnn_bridge.sources.cache import cache_folder
from returnn_bridge.sources.paths import absolute

_ALGORITHMS = ("md5", "sha1", "sha256", "sha512")


def download(
    url: str,
    folder: PathLike | None = None,
    *,
    checksum: str | None = None,
    progress: bool = True,
    timeout: float = 30,
) -> Path:
    """The path of ``url``'s file in ``folder`` (default: the cache), fetched unless it is there.

    ``checksum`` is a SHA-256 in hex, or ``"md5:..."`` and the like. ``timeout`` is the longest
    silence, in seconds. The file appears only once it is complete and checked.
    """
    pooch, path = import_extra("pooch", "download"), _target(url, folder)
    _check_checksum(checksum)
    if progress:
        import_extra("tqdm", "download")
    downloader = pooch.HTTPDownloader(
        progressbar=bool(progress), timeout=timeout, chunk_size=1 << 18
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A read-only folder can still serve a file that is there already.
        writable = os.access(path.parent, os.W_OK)
        with FileLock(path.with_name(f".{path.name}.lock")) if writable else nullcontext():
            # Another address may end in the same name, and must not get this one's file.
            origin = path.with_name(f".{path.name}.origin")
            known = origin.read_text() if path.exists() and origin.exists() else digest(url)
            if known != digest(url) and checksum is None:
                raise ConfigError(
                    f"{path} came from another address than {url}; "
                    "choose another folder, remove the file, or give a checksum"
                )
            fetcher = pooch.create(
                path.parent, "", registry={path.name: checksum}, urls={path.name: url}
            )
            fetcher.fetch(path.name, downloader=downloader)
            if writable:
                origin.write_text(digest(url))
    except (OSError, ValueError) as error:
        raise DataError(f"cannot be downloaded to {path}: {error}", file=url) from error
    return path


def download_all(
    urls: Iterable[str] | Mapping[str, str | None],
    folder: PathLike | None = None,
    *,
    threads: int = 4,
    progress: bool = True,
    timeout: float = 30,
) -> list[Path]:
    """:func:`download` for a list of addresses, or a dict from address to checksum.

    All are tried. Then one error lists those that failed; the others stay for the next call.
    """
    if isinstance(urls, str):
        raise ConfigError(f"download_all takes a list of addresses; use download({urls!r})")
    listed = list(urls)
    checksums = dict(urls) if isinstance(urls, Mapping) else dict.fromkeys(listed)
    paths = {url: _target(url, folder) for url in checksums}
    for path, count in Counter(paths.values()).most_common(1):
        if count > 1:
            raise ConfigError(f"{count} addresses end in {path.name!r}; give each its own folder")
    for checksum in checksums.values():
        _check_checksum(checksum)

    def failure_of(url: str) -> str | None:
        try:
            download(url, folder, checksum=checksums[url], progress=False, timeout=timeout)
        except DataError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(whole_number("threads", threads)) as pool:
        outcomes = pool.map(failure_of, checksums)
        if progress:
            outcomes = import_extra("tqdm", "download").tqdm(
                outcomes, total=len(paths), unit="file"
            )
        failures = [failure for failure in outcomes if failure]
    if failures:
        raise DataError(
            "\n  ".join([f"{len(failures)} of {len(paths)} downloads failed:", *failures])
        )
    return [paths[url] for url in listed]


def _target(url: str, folder: PathLike | None) -> Path:
    if not isinstance(url, str) or not re.match(r"https?://[^/?#]", url):
        raise ConfigError(f"an address must begin with http:// or https://, not {url!r}")
    name = unquote(urlsplit(url).path).rpartition("/")[2]
    if name in ("", ".", "..") or "\0" in name or "\\" in name:
        raise ConfigError(f"the address {url} must end in a file name")
    return (
        cache_folder() / "downloads-1" / digest(url) if folder is None else absolute(folder)
    ) / name


def _check_checksum(checksum: str | None) -> None:
    if checksum is None:
        return
    algorithm, _, digits = str(checksum).lower().rpartition(":")
    algorithm = algorithm or "sha256"
    size = (
        hashlib.new(algorithm, usedforsecurity=False).digest_size if algorithm in _ALGORITHMS else 0
    )
    if not size or not re.fullmatch(f"[0-9a-f]{{{2 * size}}}", digits):
        raise ConfigError(
            f"checksum={checksum!r} must be a SHA-256 in hex, or '<name>:<hex>' "
            f"with one of {', '.join(_ALGORITHMS)}"
        )
