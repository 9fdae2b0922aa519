"""The whole job, slowly and in memory, written from docs/format.md.

It shares no code with the product: plain integers, plain lists and the `tokenizers` library.
"""

import functools
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction
from math import inf

import tokenizers
import xxhash

MASK = 2**64 - 1


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def salt(label):
    return xxhash.xxh3_64_intdigest(label.encode())


def halves(text):
    return divmod(xxhash.xxh3_128_intdigest(text.encode()), 2**64)


def keyed(label, *numbers):
    key = salt(label)
    for number in numbers:
        key = mix(key ^ number)
    return key


def permute(row, count, seed, epoch=0):
    half = max(4, ((count - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(row, 2**half)
        for number in range(8):
            left, right = right, left ^ mix(right ^ salt(f"rows:{seed}:{epoch}:{number}")) % 2**half
        row = left * 2**half + right
        if row < count:
            return row


@functools.cache
def load_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer


def encode(folder, text):
    return load_tokenizer(folder).encode(text, add_special_tokens=False).ids


@dataclass
class Document:
    text: str
    source: str
    ids: list
    number: int
    copy: int = 0


def select(texts, settings, prefix, suffix):
    """Returns the training and the held-out documents. A text may come as (text, source)."""
    documents = []
    for number, item in enumerate(texts):
        text, source = (item, "") if isinstance(item, str) else item
        ids = encode(settings.tokenizer, text)
        if (
            ids
            and settings.min_doc_length < len(text) <= (settings.max_doc_length or len(text))
            and settings.min_doc_tokens <= len(ids) <= (settings.max_doc_tokens or len(ids))
        ):
            documents.append(Document(text, source, [*prefix, *ids, *suffix], number))
    copies = Counter()
    for document in sorted(documents, key=lambda document: document.source):
        document.copy = copies[document.text]
        copies[document.text] += 1
    sides = [], []
    for document in documents:
        if not (settings.dedup == "exact" and document.copy):
            draw = keyed("validation", *halves(document.text)) >> 11
            sides[draw < int(settings.validation_fraction * 2**53)].append(document)
    return sides


def row_length(settings):
    usual = 0 if settings.packing == "truncate" else 1
    return settings.seq_length + (usual if settings.overlap is None else settings.overlap)


def usable(document, settings):
    return min(len(document.ids), row_length(settings) if settings.packing == "truncate" else inf)


def quotas(documents, settings):
    sizes = Counter()
    for document in documents:
        sizes[document.source] += usable(document, settings)
    repeat, weight = (
        {pair.split("=")[0]: Fraction(pair.split("=")[1]) for pair in pairs}
        for pairs in (settings.repeat, settings.weight)
    )
    wanted = {name: size * repeat.get(name, 1) for name, size in sizes.items()}
    if weight:
        total = sum(wanted.values())
        others = sum(tokens for name, tokens in wanted.items() if name not in weight)
        for name, tokens in wanted.items():
            rest = 1 - sum(weight.values())
            wanted[name] = total * (
                weight[name] if name in weight else rest * tokens / (others or 1)
            )
    if weight and settings.steps:
        needed = (settings.steps + settings.steps // 50 + 2) * settings.batch_size
        counts = Counter(document.source for document in documents)
        rows = {
            "concat": sum(wanted.values()) / settings.seq_length,
            "best-fit": sum(wanted.values()) / row_length(settings),
            "truncate": sum(wanted[name] * counts[name] / sizes[name] for name in sizes),
        }[settings.packing]
        wanted = {name: tokens * min(1, needed / rows) for name, tokens in wanted.items()}
    return {name: int(tokens) for name, tokens in wanted.items()}


def passes(documents, settings, epoch):
    """Yields (document, pass number) for everything in the epoch."""
    for name, quota in quotas(documents, settings).items():
        buckets = defaultdict(list)
        for document in (each for each in documents if each.source == name):
            key = keyed(f"mixing:{settings.seed}", *halves(document.text), document.copy)
            buckets[key >> 52].append(document)
        widths = {b: sum(usable(d, settings) for d in buckets[b]) for b in sorted(buckets)}
        size, start = sum(widths.values()), 0
        for bucket, width in widths.items():
            middles = range(start + width // 2, (epoch + 1) * quota, size)
            for number in range(sum(middle >= epoch * quota for middle in middles)):
                yield from ((document, number) for document in buckets[bucket])
            start += width


def order(entries, settings, seed, epoch):
    """Returns (key, ids) for each (document, pass number), in stream order."""
    keyed_ids = []
    for document, number in entries:
        identity = (*halves(document.text), document.copy + (number << 40))
        key = keyed(f"documents:{seed}:{epoch}", *identity), *identity
        shuffled = settings.shuffle in ("both", "documents")
        keyed_ids.append((key if shuffled else (0, number, document.number), document.ids))
    return [(key[0], ids) for key, ids in sorted(keyed_ids)]


def best_fit(documents, length):
    pieces = [ids[at : at + length] for ids in documents for at in range(0, len(ids), length)]
    rows = []  # The one added to last comes last.
    for piece in sorted(range(len(pieces)), key=lambda piece: -len(pieces[piece])):
        fill = lambda row: sum(len(pieces[each]) for each in row)  # noqa: E731
        fitting = [row for row in reversed(rows) if fill(row) + len(pieces[piece]) <= length]
        row = max(fitting, key=fill, default=[])
        rows = [other for other in rows if other is not row] + [[*row, piece]]
    return [
        [token for piece in row for token in pieces[piece]] for row in sorted(map(sorted, rows))
    ]


def pack(stream, settings, suffix, window_documents):
    length = row_length(settings)
    if settings.packing == "truncate":
        return [
            ids if len(ids) <= length else [*ids[: length - len(suffix)], *suffix]
            for _, ids in stream
        ]
    if settings.packing == "best-fit":
        count = max(1, len(stream) // window_documents)
        windows = itertools.groupby(stream, lambda entry: (entry[0] >> 32) * count >> 32)
        return [row for _, window in windows for row in best_fit([i for _, i in window], length)]
    tokens = [token for _, ids in stream for token in ids]
    return [
        tokens[at : at + length] for at in range(0, len(tokens) - length + 1, settings.seq_length)
    ]


def splits(texts, settings, prefix=(), suffix=(0,), window_documents=2**17):
    """Returns the training rows and the validation rows for texts in input order."""

    def lay_out(entries, seed, epoch, multiple):
        cut = pack(order(entries, settings, seed, epoch), settings, suffix, window_documents)
        cut = cut[: len(cut) - len(cut) % multiple]
        if settings.shuffle in ("both", "rows"):
            places = [permute(row, len(cut), seed, epoch) for row in range(len(cut))]
            cut = [row for _, row in sorted(zip(places, cut, strict=True))]
        return cut

    training, held_out = select(texts, settings, prefix, suffix)
    wanted = settings.steps and settings.steps * settings.batch_size
    train = []
    for epoch in itertools.count():
        train += lay_out(
            passes(training, settings, epoch), settings.seed, epoch, settings.batch_size
        )
        if not train or len(train) >= (wanted or 0):
            break
    return train[:wanted], lay_out([(document, 0) for document in held_out], 0, 0, 1)


def rows(*arguments, **options):
    return splits(*arguments, **options)[0]


def content_hash(rows):
    digests = (
        xxhash.xxh3_128_intdigest(b"".join(token.to_bytes(4, "little") for token in row), uid)
        for uid, row in enumerate(rows)
    )
    return f"{sum(digests) % 2**128:032x}"
