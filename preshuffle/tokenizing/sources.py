"""Finds a tokenizer's files: on the Hub, in a folder, or at a file's path or URL."""

import codecs
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable

from preshuffle import storage
from preshuffle.errors import DataError, PreshuffleError, UsageError
from preshuffle.formats.manifest import SENTENCEPIECE_FILE
from preshuffle.messages import listed, one_line
from preshuffle.tokenizing import hub, kinds
from preshuffle.tokenizing.kinds import MERGES, REMEDY, TOKENIZER, VOCAB

TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
MODEL_CONFIG = "config.json"
_CONFIGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS, MODEL_CONFIG)
# What a folder may hold in place of a tokenizer.json.
_VOCABULARIES = (
    VOCAB,
    MERGES,
    kinds.WORD_LIST,
    kinds.TEKKEN,
    kinds.TIKTOKEN,
    SENTENCEPIECE_FILE,
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
)
_OTHER_VOCABULARY = re.compile(r"[^.].*\.(model(\.v\w+)?|tiktoken)|(\w.*)?(vocab|merges|tekken).*")
# The ends of the names of a vocabulary and its merges.
_PAIRS = ((VOCAB, MERGES), ("encoder.json", "vocab.bpe"))
# The largest that are published have about 35 MB.
_MOST_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class TokenizerFiles:
    """All the files that define a tokenizer, each under the name that its kind has.

    The vocabulary is `files[kind]`, and `file` is the name under which it was found.
    """

    name: str
    revision: str | None
    files: dict[str, bytes]
    kind: str
    file: str


def fetch(name: str, revision: str | None) -> TokenizerFiles:
    """Reads the tokenizer that --tokenizer names. A path that exists wins over a Hub name."""
    if not _is_path(name):
        paths = hub.download(name, revision, _CONFIGS, _VOCABULARIES)
        if all(path.name in _CONFIGS for path in paths):
            raise UsageError(f"{name} on the Hub holds no tokenizer; {REMEDY}")
        return _choose(name, paths[0].parent.name, {path.name: path.read_bytes() for path in paths})
    if revision is not None:
        raise UsageError(f"--tokenizer-revision is for Hub names, and {name} is a path; drop it")
    try:
        found = _from_path(storage.absolute(name))
    except PreshuffleError:
        raise
    except Exception as error:  # Each file system has errors of its own.
        raise DataError(f"cannot read tokenizer {name}: {one_line(error)}; {REMEDY}") from error
    return _choose(name, None, found)


def _is_path(name: str) -> bool:
    spelled_as_path = name.startswith(("/", ".", "~")) or name.endswith((".json", ".model", "/"))
    return spelled_as_path or name.count("/") > 1 or os.path.exists(name)


def _from_path(url: str) -> dict[str, bytes]:
    if os.path.isdir(url):
        return _from_folder(url)
    if os.path.isfile(url) or storage.split_query(url)[0].lower().endswith((".json", ".model")):
        return _from_file(url)
    return _from_folder(url) or _from_file(url)


def _from_folder(folder: str) -> dict[str, bytes]:
    found = _read(folder, [TOKENIZER]) or _read(folder, _VOCABULARIES)
    if found.keys() < {VOCAB, MERGES} and os.path.isdir(folder):
        others = (entry.name for entry in os.scandir(folder) if entry.is_file())
        found = _read(folder, sorted(filter(_OTHER_VOCABULARY.fullmatch, others)))
        for file in list(found):
            found |= _read(folder, _partners(file))
    return found and found | _read(folder, _CONFIGS)


def _from_file(url: str) -> dict[str, bytes]:
    """A SentencePiece model that is named stands alone, whatever lies beside it."""
    path, query = storage.split_query(url)
    above, _, file = path.rpartition("/")
    folder = above + query
    if not (found := _read(folder, [file])):
        return {}
    kind = kinds.kind_of(found[file], file) or TOKENIZER
    if kind in (VOCAB, MERGES):
        found |= _read(folder, _partners(file)) or _read(folder, {VOCAB, MERGES} - {kind})
    beside = {} if kind == SENTENCEPIECE_FILE else _read(folder, _CONFIGS)
    return beside | {file if kind != TOKENIZER else TOKENIZER: found.pop(file)} | found


def _partners(file: str) -> list[str]:
    """gpt2-vocab.json goes with gpt2-merges.txt."""
    ends = [*_PAIRS, *(pair[::-1] for pair in _PAIRS)]
    return [file.removesuffix(own) + other for own, other in ends if file.endswith(own)]


def _read(folder: str, files: Iterable[str]) -> dict[str, bytes]:
    found = {}
    for file in files:
        url = storage.join(folder, file)
        with contextlib.suppress(FileNotFoundError):
            found[file] = storage.read(url, 0, _MOST_BYTES + 1)
        if len(found.get(file, b"")) > _MOST_BYTES:
            kinds.kind_of(found[file][:1024], file)
            raise UsageError(f"{file} has over 256 MiB, which no tokenizer has; {REMEDY}")
    return found


def _choose(name: str, revision: str | None, found: dict[str, bytes]) -> TokenizerFiles:
    """Keeps the configuration, and the vocabulary of the kind that says most."""
    found = {file: data.removeprefix(codecs.BOM_UTF8) for file, data in found.items()}
    files = {file: found.pop(file) for file in _CONFIGS if file in found}
    by_kind: dict[str | None, list[str]] = {}
    for file, data in found.items():
        by_kind.setdefault(kinds.kind_of(data, file), []).append(file)
    for kind, *others in kinds.BEST_FIRST:
        if all(each in by_kind for each in (kind, *others)):
            if len({found[file] for file in by_kind[kind]}) > 1:
                problem = f"{name} holds several tokenizers ({listed(by_kind[kind])})"
                raise UsageError(f"{problem}; set --tokenizer to one file")
            files |= {each: found[by_kind[each][0]] for each in (kind, *others)}
            return TokenizerFiles(name, revision, files, kind, by_kind[kind][0])
    if VOCAB in by_kind or MERGES in by_kind:
        has, lacks = (VOCAB, MERGES) if VOCAB in by_kind else (MERGES, VOCAB)
        raise UsageError(f"{name} has only half of a BPE tokenizer, its {has}; add its {lacks}")
    raise UsageError(f"no tokenizer found at {name}; {REMEDY}")
