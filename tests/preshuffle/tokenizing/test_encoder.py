import functools
import inspect
import json
import random
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from preshuffle.errors import DataError
from preshuffle.tokenizing.cuts import Cutter, Preprocessing
from preshuffle.tokenizing.encoder import Encoder, load_encoder
from preshuffle.tokenizing.engines import Reference
from preshuffle.tokenizing.resolve import resolve_tokenizer
from preshuffle.tokenizing.routing import Router
from preshuffle.tokenizing.settings import TokenizerSettings
from tests import split_rules

PYTHIA = "EleutherAI/pythia-70m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"
ROBERTA = "FacebookAI/roberta-base"
ENGINES = {PYTHIA: "gigatoken", ROBERTA: "gigatoken", SMOL: "tokie", BERT: "tokie", T5: "tokie"}
ATOMS = [
    *"aZ19     \n\n\t\r'.,-#/\0\x04\x0b\x0c\x7f\x85\xa0",
    *"é中’й²Ⅳⓐ▁Σİ\u3000\u0301\u0316\u200d\u1100\u1161",
    *["  ", "'s", "'ll", "the", "<|endoftext|>", "[CLS]", "</s>", "<mask>", "\u2e43", "\u1df6"],
    "\U000105d2\u0307",
    "\U00011935\U00011930",
]


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@functools.cache
def resolved(name, special_tokens="text", engine="auto"):
    settings = TokenizerSettings(tokenizer=name, special_tokens=special_tokens, eos="none")
    return resolve_tokenizer(settings, engine)


def awkward_texts(count, longest):
    rng = random.Random(1)

    def atom():
        if rng.random() < 0.9:
            return rng.choice(ATOMS)
        return chr(rng.choice([rng.randrange(0x3100), rng.randrange(0xF900, 0x20000)]))

    return ["".join(atom() for _ in range(rng.randrange(longest))) for _ in range(count)]


def assert_reference_ids(spec, data, texts):
    reference = Tokenizer.from_buffer(data)
    reference.encode_special_tokens = not spec.parse_special
    ids, lengths = Encoder(spec, data).encode([text.encode() for text in texts])
    assert (ids.dtype, lengths.dtype) == (np.uint32, np.int64)
    for text, actual in zip(texts, np.split(ids, np.cumsum(lengths)[:-1]), strict=True):
        assert actual.tolist() == reference.encode(text, add_special_tokens=False).ids, text[:80]


@pytest.mark.parametrize("special_tokens", ["text", "parse"])
@pytest.mark.parametrize("name", ENGINES)
def test_fast_engines_give_the_reference_ids(name, special_tokens):
    spec, data = resolved(name, special_tokens)
    assert spec.engine == ENGINES[name]
    texts = [*awkward_texts(2000, 14), *awkward_texts(3, 5000), inspect.getsource(textwrap)]
    texts += [f"x {unit * 12000} y" for unit in ("a", " ", "中")]
    assert_reference_ids(spec, data, texts)


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_document_longer_than_a_piece(engine):
    text = inspect.getsource(textwrap) * 56
    assert_reference_ids(*resolved(PYTHIA, "text", engine), ["", text, "", "end"])


def assert_cuts_keep_the_ids(tokenizer):
    cutter = Cutter(Preprocessing.read(tokenizer.to_str().encode()))
    text = "".join(awkward_texts(4000, 14))
    pieces = [piece.decode() for piece in cutter.pieces(text.encode(), 1)]
    assert len(pieces) > 100
    apart = [i for piece in pieces for i in tokenizer.encode(piece, add_special_tokens=False).ids]
    assert apart == tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    ("name", "splitter"),
    [
        *((name, None) for name in ENGINES),
        (PYTHIA, pre_tokenizers.ByteLevel(add_prefix_space=True)),
        (T5, pre_tokenizers.Metaspace(prepend_scheme="first")),
    ],
)
def test_cutting_at_every_cut_keeps_the_ids(name, splitter):
    tokenizer = Tokenizer.from_buffer(resolved(name)[1])
    if splitter:
        tokenizer.pre_tokenizer = splitter
    assert_cuts_keep_the_ids(tokenizer)


@pytest.mark.parametrize("rule", split_rules.RULES)
def test_an_odd_character_sends_only_its_word_to_the_reference(rule, tmp_path):
    # Trained on the awkward texts, so that tokens span whatever the rule lets them span.
    tokenizer = split_rules.train(rule, awkward_texts(4000, 14), 3000)
    assert_cuts_keep_the_ids(tokenizer)
    tokenizer.save(str(tmp_path / "t.json"))
    spec, data = resolved(str(tmp_path / "t.json"))
    assert spec.engine != "reference"
    assert_reference_ids(spec, data, [*awkward_texts(1000, 14), *awkward_texts(3, 5000)])

    reference, given = Reference.load(data, False), []

    def watched(texts):
        given.extend(texts)
        return reference(texts)

    router = Router(spec.engine, data, False, watched)
    texts = [f"{'a word ' * 99}{odd}{' and more' * 99}".encode() for odd in "\U0001fa77\U00010940"]
    router(texts)
    given.clear()
    router(texts)
    assert set(given) <= {" \U00010940".encode()}


@pytest.mark.parametrize("token", [AddedToken("the", lstrip=True), "\na"])
def test_a_token_that_reaches_over_the_start_of_a_line(token):
    tokenizer = split_rules.train("gpt-oss", awkward_texts(400, 14), 400)
    tokenizer.add_tokens([token])
    assert_cuts_keep_the_ids(tokenizer)


def test_a_tokenizer_that_looks_across_words_is_never_cut(tmp_path):
    phrase, replacing = (Tokenizer.from_buffer(resolved(PYTHIA)[1]) for _ in range(2))
    phrase.add_tokens(["New York"])
    replacing.normalizer = normalizers.Replace("w Y", "wy")
    for tokenizer in (phrase, replacing):
        assert Cutter(Preprocessing.read(tokenizer.to_str().encode())).after(b"New York", 0) == 8
        tokenizer.save(str(tmp_path / "t.json"))
        settings = TokenizerSettings(tokenizer=str(tmp_path / "t.json"), eos="none")
        assert_reference_ids(*resolve_tokenizer(settings), ["New York\u1df6 " * 2000])


def test_the_spot_check_stops_an_engine_that_differs():
    # Only the reference applies this normalizer, and only to a word that no probe holds.
    spec, data = resolved(SMOL)
    fields = json.loads(data)
    fields["normalizer"] = {"type": "Replace", "pattern": {"Regex": "zebra"}, "content": "horse"}
    with pytest.raises(DataError, match="--tokenizer-engine reference"):
        Encoder(spec, json.dumps(fields).encode()).encode([b"a zebra crossing"])


def test_threads_share_one_encoder(tmp_path):
    spec, data = resolved(PYTHIA)
    url = str(tmp_path / spec.file)
    Path(url).write_bytes(data)
    texts = [text.encode() for text in awkward_texts(300, 14)]
    with ThreadPoolExecutor(4) as pool:
        encoders = list(pool.map(lambda _: load_encoder(spec, url), range(4)))
        results = list(pool.map(lambda encoder: encoder.encode(texts)[0].tolist(), encoders))
    assert all(encoder is encoders[0] for encoder in encoders)
    assert all(result == results[0] for result in results)


def test_a_changed_or_missing_file_is_refused(tmp_path):
    spec, data = resolved(PYTHIA)
    path = tmp_path / spec.file
    with pytest.raises(DataError, match="is missing"):
        load_encoder(spec, str(path))
    path.write_bytes(data)
    with pytest.raises(DataError, match="is not the file"):
        load_encoder(msgspec.structs.replace(spec, hash="0" * 32), str(path))


def test_decoding_keeps_special_tokens():
    encoder = Encoder(*resolved(PYTHIA))
    ids, _ = encoder.encode([b"Hello there"])
    assert encoder.decode(np.append(ids, 0).astype(np.uint16)) == "Hello there<|endoftext|>"
    assert [len(array) for array in encoder.encode([])] == [0, 0]


@pytest.mark.parametrize(
    ("name", "unit", "mebibytes"), [(PYTHIA, b"a", 65), (SMOL, b"a", 17), (BERT, b".", 5)]
)
def test_too_much_text_with_no_cut_is_refused(name, unit, mebibytes):
    with pytest.raises(DataError, match=r"^.*--split-long-docs.*$"):
        Encoder(*resolved(name)).encode([unit * (mebibytes << 20)])
