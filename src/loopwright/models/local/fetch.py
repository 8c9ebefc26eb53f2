"""The child process that turns a hub repo into one GGUF file in the cache."""

import hashlib
import json
import os
import shutil
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from gguf import QuantError
from httpx2 import HTTPError
from huggingface_hub import HfApi, RepoFile, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from loopwright.core.errors import ConfigError, ProviderError
from loopwright.models.local.child import run_child_job
from loopwright.models.local.convert import ARCHITECTURE, convert_model, create_progress_bar

PREFERRED_QUANTIZATIONS = ("q8_0", "q4_k_m")
MODEL_HINT = f"Name a repo that holds a GGUF file or {ARCHITECTURE} safetensors, or give the path of a GGUF file."
CONVERTED_SIZE_RATIO = 8.5 / 16  # Bits for each weight, after and before conversion.


@dataclass(frozen=True)
class Download:
    """Resumable downloads from one commit. Those of huggingface_hub discard a partial file."""

    repo: str
    commit: str | None
    directory: Path

    def check_disk_space(self, files: list[RepoFile], *, will_convert: bool) -> None:
        """Print the download size. Raises ConfigError if the disk has too little free space."""
        total = sum(file.size for file in files)
        remaining = total - sum(self._get_downloaded_size(file) for file in files)
        needed = remaining + (total * CONVERTED_SIZE_RATIO if will_convert else 0)
        self.directory.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.directory).free
        if needed > free:
            raise ConfigError(
                f"{self.repo} needs {_format_size(needed)} in {self.directory}, which has {_format_size(free)} free. "
                "Free some space, or set XDG_CACHE_HOME to a directory on a larger disk."
            )
        resuming = f" Resuming, with {_format_size(remaining)} to go." if remaining < total else ""
        print(f"Downloading {self.repo}: {_format_size(total)}, once.{resuming}", file=sys.stderr)

    def download_file(self, file: RepoFile) -> Path:
        self.directory.mkdir(parents=True, exist_ok=True)
        path, offset = self._get_path(file), self._get_downloaded_size(file)
        # Only large files are in LFS, and only they get a progress bar.
        progress = create_progress_bar(
            desc=path.name, total=file.size, initial=offset, unit="B", unit_scale=True, disable=not file.lfs
        )
        with progress, path.open("ab") as output:
            url = hf_hub_url(self.repo, file.path, revision=self.commit)
            headers = build_hf_headers()
            http_get(url, output, resume_size=offset, expected_size=file.size, headers=headers, _tqdm_bar=progress)
        with path.open("rb") as downloaded:
            is_corrupt = file.lfs and hashlib.file_digest(downloaded, "sha256").hexdigest() != file.lfs.sha256
        if is_corrupt:
            path.unlink()
            raise ProviderError(f"{file.path} of {self.repo} failed its SHA-256 check. Run again to download it anew.")
        return path

    def _get_path(self, file: RepoFile) -> Path:
        return self.directory / Path(file.path).name

    def _get_downloaded_size(self, file: RepoFile) -> int:
        path = self._get_path(file)
        return path.stat().st_size if path.exists() else 0


def fetch_model(repo: str, file: str) -> dict[str, Any]:
    target = Path(file)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _acquire_lock(repo, target):
            if not target.exists():
                _build_model_file(repo, target)
    except (HTTPError, OSError, HFValidationError) as error:
        is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        if is_refused or isinstance(error, HFValidationError):
            message = f'The hub has no model "{repo}" for you. Check the name; set HF_TOKEN if it is gated.'
            raise ConfigError(message) from error
        raise ProviderError(f"Could not fetch {repo}: {error}\nRun again to resume.") from error
    return {}


def _acquire_lock(repo: str, target: Path) -> AbstractContextManager[object]:
    lock = FileLock(target.with_suffix(".lock"))
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process that is fetching {repo}.", file=sys.stderr)
        return lock.acquire()


def _build_model_file(repo: str, target: Path) -> None:
    hub = HfApi()
    commit = hub.model_info(repo).sha
    files = {file.path: file for file in hub.list_repo_tree(repo, revision=commit) if isinstance(file, RepoFile)}
    partial_directory = target.with_suffix(".partial")
    # A directory for each commit, so that a resumed download never joins the halves of two versions.
    download = Download(repo, commit, partial_directory / Path(commit or "main").name)

    if prebuilt := _choose_gguf(repo, files):
        download.check_disk_space([prebuilt], will_convert=False)
        model = download.download_file(prebuilt)
    else:
        model = _download_and_convert(download, files)
    with model.open("rb+") as written:
        os.fsync(written.fileno())
    model.replace(target)
    shutil.rmtree(partial_directory)
    print(f"Saved {target} ({_format_size(target.stat().st_size)}).", file=sys.stderr)


def _choose_gguf(repo: str, files: dict[str, RepoFile]) -> RepoFile | None:
    # Neither an image encoder (mmproj) nor one part of a split model runs alone.
    names = [name for name in files if name.endswith(".gguf") and "mmproj" not in name and "-of-0" not in name]
    preferred = [name for quantization in PREFERRED_QUANTIZATIONS for name in names if quantization in name.lower()]
    if len(names) > 1 and not preferred:
        raise ConfigError(f"{repo} holds several models: {', '.join(names)}. Download one and give its path.")
    return files[(preferred or names)[0]] if names else None


def _download_and_convert(download: Download, files: dict[str, RepoFile]) -> Path:
    weights = [file for name, file in files.items() if name.startswith("model") and name.endswith(".safetensors")]
    if not weights or not {"config.json", "tokenizer.json"} <= files.keys():
        raise ConfigError(f"{download.repo} holds no model that runs locally. {MODEL_HINT}")
    model = download.directory / "converted.gguf"
    try:
        architectures = json.loads(download.download_file(files["config.json"]).read_bytes()).get("architectures")
        if architectures != [ARCHITECTURE]:
            raise ValueError(f"its architecture is {architectures}")
        needed = [files["tokenizer.json"], *weights]
        download.check_disk_space(needed, will_convert=True)
        for file in needed:
            download.download_file(file)
        print("Converting it to 8 bits.", file=sys.stderr)
        convert_model(download.directory, model)
    except ConfigError:
        raise
    except (ValueError, KeyError, QuantError) as error:
        shutil.rmtree(download.directory)
        raise ConfigError(f"{download.repo} cannot be converted: {error}. {MODEL_HINT}") from error
    return model


def _format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


if __name__ == "__main__":
    run_child_job(fetch_model)
