"""The suites that time kinds of tokenizer. Their vocabularies are trained here, on the prose."""

import itertools
import json
import time

import numpy as np
import sentencepiece

from benchmarks import corpora
from preshuffle.tokenizing.sentencepiece_model import SentencePieceModel
from tests import split_rules

RULES = ["DeepSeek", "gpt-oss", "Gemma", "Mistral"]
# Both are newer than Python 3.11's tables. The engines may differ on the letter.
ODD = {"emoji": "\U0001fa77", "letter": "\U00010940"}
SIZE = 32_000


def _texts(folder, shards):
    lines = corpora.read_lines(*corpora.shards_of(folder)[:shards])
    return [json.loads(line)["text"] for line in lines]


@corpora.made_once
def vocabularies(home, folder):
    texts = _texts(corpora.prose(home), 1)
    for rule in RULES:
        split_rules.train(rule, texts, SIZE).save(str(folder / f"{rule}.json"))
    # The options are those of Llama 2's model.
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=itertools.chain.from_iterable(map(str.splitlines, texts)),
        model_prefix=folder / "bpe",
        model_type="bpe",
        vocab_size=SIZE,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        byte_fallback=True,
        split_digits=True,
        minloglevel=2,
    )


@corpora.made_once
def odd_texts(home, folder):
    """A third of the mixed corpus, with a plain or an odd character amid every document."""
    texts = _texts(corpora.mixed(home), 10)
    for name, character in {"plain": "x", **ODD}.items():
        (folder / name).mkdir()
        marked = (text[: len(text) // 2] + character + text[len(text) // 2 :] for text in texts)
        corpora.deal(corpora.as_lines(name, marked), folder / name, 10)


def odd_characters(bench):
    """Builds with an odd character in every document, under four tokenizers' split rules."""
    texts, folder = odd_texts(bench.home), vocabularies(bench.home)
    for rule in RULES:
        flags = "--tokenizer", folder / f"{rule}.json", "--eos", "<eos>"
        plain, *odd = bench.medians(
            **{n: lambda n=n, f=flags: bench.build(texts / n, *f) for n in ["plain", *ODD]}
        )
        bench.record(f"{rule}'s rule: seconds", plain.seconds)
        for name, run in zip(ODD, odd, strict=True):
            ratio = run.seconds / plain.seconds
            bench.record(f"{rule}'s rule: a new {name} / none", ratio, at_most=1.5)


def sentencepiece_bpe(bench):
    """A SentencePiece BPE model beside the library's own encoder, on one core."""
    model = (vocabularies(bench.home) / "bpe.model").read_bytes()
    library = sentencepiece.SentencePieceProcessor(model_proto=model)
    for corpus, shards, wanted in (corpora.mixed, 4, 4), (corpora.prose, 8, None):
        texts = [text.encode() for text in _texts(corpus(bench.home), shards)]
        ours, our_seconds, their_seconds = SentencePieceModel("bpe", model), 0, 0
        megabytes = np.cumsum([len(text) for text in texts]) >> 20
        for _, numbers in itertools.groupby(range(len(texts)), megabytes.__getitem__):
            some = [texts[number] for number in numbers]
            began = time.process_time()
            ids, lengths = ours.encode(some)
            between = time.process_time()
            expected = library.encode(some, num_threads=1)
            our_seconds += between - began
            their_seconds += time.process_time() - between
            if [each.tolist() for each in np.split(ids, np.cumsum(lengths)[:-1])] != expected:
                raise SystemExit("the ids are not SentencePiece's")
        label, size = f"SentencePiece BPE, {corpus.__name__}", sum(map(len, texts)) / 1e6
        bench.record(f"{label}: MB/s", size / our_seconds)
        bench.record(f"{label}: the library's MB/s", size / their_seconds)
        bench.record(
            f"{label}: speed over the library", their_seconds / our_seconds, at_least=wanted
        )
