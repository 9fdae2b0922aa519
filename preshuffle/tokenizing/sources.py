"""Finds a tokenizer's files: on the Hub, in a folder, or at a file's path or URL."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from preshuffle import storage
from preshuffle.errors import DataError, PreshuffleError, UsageError
from preshuffle.formats.manifest import SENTENCEPIECE_FILE
from preshuffle.messages import no_logs

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
MODEL_CONFIG = "config.json"
_CONFIGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, MODEL_CONFIG)
# What transformers can make a tokenizer.json from.
_VOCABULARIES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "added_tokens.json",
)
_REMEDY = "set --tokenizer to a Hub name, a folder, a tokenizer.json or a .model file"


@dataclasses.dataclass(frozen=True)
class TokenizerFiles:
    """The contents, by file name, of all the files that define a tokenizer."""

    name: str
    revision: str | None
    files: dict[str, bytes]

    @property
    def is_sentencepiece(self) -> bool:
        """Whether this is a bare model. A configuration beside one may add or renumber tokens."""
        return len(self.files) == 1 and next(iter(self.files)).endswith(".model")


def fetch(name: str, revision: str | None) -> TokenizerFiles:
    """Reads the tokenizer that --tokenizer names. A path that exists wins over a Hub name."""
    if not _is_path(name):
        with quiet():
            return _from_hub(name, revision)
    if revision is not None:
        raise UsageError(f"--tokenizer-revision is for Hub names, and {name} is a path; drop it")
    try:
        files = _from_path(name)
    except Exception as error:  # Each file system has errors of its own.
        raise DataError(f"cannot read tokenizer {name}: {one_line(error)}; {_REMEDY}") from error
    if not files.keys() - set(_CONFIGS):
        raise UsageError(f"no tokenizer found at {name}; {_REMEDY}")
    return TokenizerFiles(name, None, files)


def one_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keeps the warnings and progress bars of Hugging Face's libraries off the terminal."""
    from huggingface_hub import utils

    with no_logs(), warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        if not utils.are_progress_bars_disabled():  # type: ignore[attr-defined]
            stack.callback(utils.enable_progress_bars)  # type: ignore[attr-defined]
        utils.disable_progress_bars()  # type: ignore[attr-defined]
        yield


def _is_path(name: str) -> bool:
    spelled_as_path = name.startswith(("/", ".", "~")) or name.endswith((".json", ".model", "/"))
    return spelled_as_path or name.count("/") > 1 or os.path.exists(name)


def _from_path(name: str) -> dict[str, bytes]:
    url = storage.absolute(name)
    path, query = storage.split_query(url)
    if path.lower().endswith(".model") and not os.path.isdir(url):
        return _read_present({SENTENCEPIECE_FILE: url})
    if path.endswith(".json") or os.path.isfile(url):
        folder = path.rpartition("/")[0] + query
        files = _read_present({TOKENIZER: url})
        if not files:
            return {}
    else:
        folder = url
        files = _read_present({TOKENIZER: storage.join(folder, TOKENIZER)})
    others = _CONFIGS if files else _CONFIGS + _VOCABULARIES
    files |= _read_present({file: storage.join(folder, file) for file in others})
    if not files and os.path.isdir(folder):
        models = [file for file in Path(folder).glob("*.model") if file.is_file()]
        if len(models) == 1:
            return {SENTENCEPIECE_FILE: models[0].read_bytes()}
    return files


def _read_present(urls: dict[str, str]) -> dict[str, bytes]:
    files = {}
    for file, url in urls.items():
        with contextlib.suppress(FileNotFoundError):
            files[file] = storage.read(url)
    return files


def _from_hub(name: str, revision: str | None) -> TokenizerFiles:
    """Asks the Hub which commit `revision` is; the files of a commit come from its cache."""
    from concurrent.futures import ThreadPoolExecutor

    try:
        first = _download(name, TOKENIZER, revision)
        names = _CONFIGS if first else _CONFIGS + _VOCABULARIES
        pinned = first.parent.name if first else revision
        with ThreadPoolExecutor(len(names)) as pool:
            paths = [first, *pool.map(lambda file: _download_other(name, file, pinned), names)]
    except Exception as error:
        raise _explain(error, name, revision) from error
    found = [path for path in paths if path]
    if all(path.name in _CONFIGS for path in found):
        raise UsageError(f"{name} on the Hub holds no tokenizer; {_REMEDY}")
    return TokenizerFiles(
        name, found[0].parent.name, {path.name: path.read_bytes() for path in found}
    )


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
    except errors.LocalEntryNotFoundError:
        # Offline, with a cache that another program filled with only the files it needed.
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
        return UsageError(f"no tokenizer found at {name!r}; {_REMEDY}")
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) in (401, 403, 404):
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
