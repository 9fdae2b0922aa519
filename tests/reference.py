"""The whole job, slowly and in memory, written from docs/format.md.

It shares no code with the product: plain integers, plain lists and the `tokenizers` library.
"""

import functools
from collections import Counter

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


def rows(texts, settings, prefix=(), suffix=(0,)):
    """Returns the training rows for texts in input order, or [] if they fill no batch."""
    documents, copies = [], Counter()
    for text in texts:
        ids = encode(settings.tokenizer, text)
        if ids and settings.min_doc_length < len(text) <= (settings.max_doc_length or len(text)):
            identity = (*halves(text), copies[text])
            key = keyed(f"documents:{settings.seed}:0", *identity)
            documents.append(((key, *identity), [*prefix, *ids, *suffix]))
            copies[text] += 1
    if settings.shuffle in ("both", "documents"):
        documents.sort()
    stream = [token for _, ids in documents for token in ids]
    length = settings.seq_length + (1 if settings.overlap is None else settings.overlap)
    cut = [
        stream[at : at + length] for at in range(0, len(stream) - length + 1, settings.seq_length)
    ]
    cut = cut[: len(cut) - len(cut) % settings.batch_size]
    if settings.shuffle in ("both", "rows"):
        cut = [
            row
            for _, row in sorted(
                (permute(n, len(cut), settings.seed), row) for n, row in enumerate(cut)
            )
        ]
    return cut


def content_hash(rows):
    digests = (
        xxhash.xxh3_128_intdigest(b"".join(token.to_bytes(4, "little") for token in row), uid)
        for uid, row in enumerate(rows)
    )
    return f"{sum(digests) % 2**128:032x}"
