"""The two libraries that segment text. Each is loaded only for the flag that needs it."""

import functools
import importlib
import importlib.metadata
import warnings
from collections.abc import Callable
from typing import Any

from preshuffle.errors import UsageError
from preshuffle.interop.tokenize.segmenting.settings import SegmentSettings

# By library: the flag that needs it, and the extra that installs it.
_NEEDED_BY = {
    "sentencex": ("--split-sentences", "sentences"),
    "jieba": ("--cn-whole-word-segment", "chinese"),
}


def versions(settings: SegmentSettings) -> dict[str, str]:
    """Returns the version of each library that `settings` need, or refuses if one is missing."""
    needed = {"sentencex": settings.finds_sentences, "jieba": settings.finds_words}
    found = {}
    for name in filter(needed.__getitem__, needed):
        try:
            found[name] = importlib.metadata.version(name)
        except ImportError:
            raise _missing(name) from None
    return found


@functools.cache
def sentence_finder() -> Callable[[str], list[str]]:
    return functools.partial(_load("sentencex").segment, "en")


@functools.cache
def word_finder() -> Callable[[str], list[str]]:
    finder = _load("jieba").Tokenizer()
    # Left to itself, jieba logs, and trusts a cache file in the shared temporary folder.
    finder.FREQ, finder.total = finder.gen_pfdict(finder.get_dict_file())
    finder.initialized = True
    return lambda text: list(finder.cut(text))


def _load(name: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(name)
    except ImportError:
        raise _missing(name) from None


def _missing(name: str) -> UsageError:
    flag, extra = _NEEDED_BY[name]
    return UsageError(f"{flag} needs {name} on every worker: pip install 'preshuffle[{extra}]'")
