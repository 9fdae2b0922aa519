"""Downloads a tokenizer's files from the Hugging Face Hub, through the Hub's own cache."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from preshuffle.errors import DataError, PreshuffleError, UsageError
from preshuffle.messages import no_logs, one_line
from preshuffle.storage.faults import http_status
from preshuffle.tokenizing.kinds import REMEDY, TOKENIZER


def download(
    name: str, revision: str | None, beside: Sequence[str], instead: Sequence[str]
) -> list[Path]:
    """Returns those that exist of tokenizer.json, the files `beside` it and those `instead` of it.

    The Hub is asked which commit `revision` is. That commit names the folder of each file.
    """
    from concurrent.futures import ThreadPoolExecutor

    try:
        with quiet():
            first = _download(name, TOKENIZER, revision)
            names = beside if first else [*beside, *instead]
            pinned = first.parent.name if first else revision
            with ThreadPoolExecutor(len(names)) as pool:
                others = list(pool.map(lambda file: _download_other(name, file, pinned), names))
    except Exception as error:
        raise _explain(error, name, revision) from error
    return [path for path in (first, *others) if path]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keeps the warnings and progress bars of Hugging Face's libraries off the terminal."""
    from huggingface_hub import utils

    with no_logs(), warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        if not utils.are_progress_bars_disabled():  # type: ignore[attr-defined]
            stack.callback(utils.enable_progress_bars)  # type: ignore[attr-defined]
        utils.disable_progress_bars()  # type: ignore[attr-defined]
        yield


def _download(name: str, file: str, revision: str | None) -> Path | None:
    """Returns the file's place in the Hub's cache, or None if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.LocalEntryNotFoundError:
        if _known_absent(name, file, revision):
            return None
        raise
    except errors.EntryNotFoundError:
        return None


def _download_other(name: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors

    if _known_absent(name, file, revision):
        return None
    try:
        return _download(name, file, revision)
    except errors.LocalEntryNotFoundError as error:
        # The file may well exist, and without it the EOS or the ids could differ.
        if (status := http_status(error)) == 429 or status >= 500:
            raise
        # A mirror's plain 404, or offline with a cache that holds only what another program needed.
        return None


def _known_absent(name: str, file: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, file, revision=revision)
    return cached is not None and not isinstance(cached, str)


def _explain(error: Exception, name: str, revision: str | None) -> PreshuffleError:
    from huggingface_hub import errors

    if isinstance(error, errors.RevisionNotFoundError):
        return UsageError(f"{name} has no revision {revision!r}; check --tokenizer-revision")
    if isinstance(error, errors.GatedRepoError):
        return UsageError(f"{name} is gated; accept its terms on the Hub and set HF_TOKEN")
    if isinstance(error, errors.HFValidationError):
        return UsageError(f"no tokenizer found at {name!r}; {REMEDY}")
    if http_status(error) in (401, 403, 404):
        wanted = name if revision is None else f"{name} at revision {revision!r}"
        return UsageError(
            f"no tokenizer {wanted} here or on the Hub; check --tokenizer, "
            "or set HF_TOKEN if it is private"
        )
    if isinstance(error, OSError) and error.filename:
        return DataError(f"cannot store tokenizer {name}: {one_line(error)}; set HF_HOME")
    return DataError(
        f"cannot reach the Hub for tokenizer {name}, and it is not in the Hub's cache; "
        "check the network and HF_HUB_OFFLINE, or set --tokenizer to a folder or a tokenizer.json"
    )
