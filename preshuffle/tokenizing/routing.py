"""Gives a fast engine all the text it is known to get right, and the reference the rest."""

import itertools
from collections.abc import Sequence

import numpy as np

from preshuffle.tokenizing.cuts import AddedToken, Cutter, Preprocessing
from preshuffle.tokenizing.engines import Encoded, Engine, concatenate, load_fast
from preshuffle.tokenizing.suspects import Suspects

_PIECE_BYTES = {"gigatoken": 1 << 20, "tokie": 1 << 11, "reference": 1 << 16}
# tokie spreads a word of 10,000 bytes over threads, which changes its ids.
_TOKIE_MAX_BYTES = 1 << 12
_GROUP_BYTES = 1 << 24
# Suspects nearer than this share one call of the reference.
_MERGE_BYTES = 32


class Router:
    """An engine with the reference's ids, whichever library does most of the work."""

    def __init__(self, name: str, data: bytes, parse_special: bool, reference: Engine) -> None:
        steps = Preprocessing.read(data)
        self.cutter = Cutter(steps)
        self._name = name
        self._reference = reference
        self._fast = reference
        self.suspects: Suspects | None = None
        if name != "reference":
            self._fast = load_fast(name, data, parse_special)
            tokens = _suspect_tokens(steps.added_tokens, name == "tokie" or parse_special)
            self.suspects = Suspects(self._fast, reference, tokens, steps.may_compose)

    def __call__(self, texts: Sequence[bytes]) -> Encoded:
        size = _PIECE_BYTES[self._name]
        if max(map(len, texts), default=0) <= size:
            return self._route(texts)
        cut = [list(self.cutter.pieces(t, size)) if len(t) > size else [t] for t in texts]
        pieces = list(itertools.chain.from_iterable(cut))
        groups = np.cumsum([len(piece) for piece in pieces]) // _GROUP_BYTES
        bounds = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(pieces)]
        ids, lengths = concatenate(
            [self._route(pieces[a:b]) for a, b in itertools.pairwise(bounds)]
        )
        return ids, np.add.reduceat(lengths, np.cumsum([0, *map(len, cut[:-1])]))

    def _route(self, texts: Sequence[bytes]) -> Encoded:
        if self.suspects is None:
            return self._reference(texts)
        if self._name != "tokie":
            return self._encode_around(texts, self.suspects.find(texts), [])
        long = [i for i, text in enumerate(texts) if len(text) > _TOKIE_MAX_BYTES]
        short = [text if len(text) <= _TOKIE_MAX_BYTES else b"" for text in texts]
        return self._encode_around(texts, self.suspects.find(short), long)

    def _encode_around(
        self, texts: Sequence[bytes], found: dict[int, list[int]], whole: list[int]
    ) -> Encoded:
        """The reference gets the words at the positions `found`, and the texts in `whole`."""
        if not found and not whole:
            return self._encode_fast(texts)
        stretches = {i: self._alternate(texts[i], positions) for i, positions in found.items()}
        stretches |= {i: [b"", texts[i], b""] for i in whole}
        clean: list[bytes] = []
        doubtful: dict[int, bytes] = {}
        counts = np.ones(len(texts), np.int64)
        done = 0
        for index, parts in sorted(stretches.items()):
            clean += texts[done:index]
            for rank, part in enumerate(parts):
                if rank % 2:
                    doubtful[len(clean)] = part
                clean.append(b"" if rank % 2 else part)
            counts[index] = len(parts)
            done = index + 1
        clean += texts[done:]
        ids, lengths = self._replace(self._encode_fast(clean), doubtful)
        return ids, np.add.reduceat(lengths, np.cumsum(counts) - counts)

    def _alternate(self, text: bytes, positions: list[int]) -> list[bytes]:
        """Cuts `text` into stretches: clean, suspect, clean and so on. A clean one may be empty."""
        bounds = [0]
        for position in positions:
            if position < bounds[-1]:
                continue
            end = self.cutter.after(text, position + 1)
            if len(bounds) > 1 and position < bounds[-1] + _MERGE_BYTES:
                bounds[-1] = end
            else:
                bounds += [self.cutter.before(text, position, bounds[-1]), end]
        return [text[a:b] for a, b in itertools.pairwise([*bounds, len(text)])]

    def _encode_fast(self, texts: Sequence[bytes]) -> Encoded:
        encoded = self._fast(texts)
        if self._name != "tokie":
            return encoded
        # For a blank text, tokie's SentencePiece gives a lone "▁" where the reference gives none.
        lone = np.flatnonzero(encoded[1] == 1).tolist()
        return self._replace(encoded, {index: texts[index] for index in lone})

    def _replace(self, encoded: Encoded, texts: dict[int, bytes]) -> Encoded:
        """Returns `encoded` with the reference's ids of `texts`, whose indices must ascend."""
        if not texts:
            return encoded
        ids, lengths = encoded
        new_ids, new_lengths = self._reference(list(texts.values()))
        ends = np.cumsum(lengths)
        parts = []
        done = 0
        for index, new in zip(texts, np.split(new_ids, np.cumsum(new_lengths)[:-1]), strict=True):
            parts += [ids[done : ends[index] - lengths[index]], new]
            done = ends[index]
        lengths[list(texts)] = new_lengths
        return np.concatenate([*parts, ids[done:]]), lengths


def _suspect_tokens(tokens: list[AddedToken], all_special: bool) -> list[AddedToken]:
    """Returns the added tokens whose spelling the reference must handle.

    Even where special tokens are ordinary text, the reference finds them first and only then
    lets them go, so one can hide an added token that overlaps it.
    """
    ordinary = [token.content for token in tokens if not token.special]
    edges = {c for content in ordinary for c in content[:1]}
    return [
        token
        for token in tokens
        if token.single_word or (token.special and (all_special or edges & set(token.content)))
    ]
