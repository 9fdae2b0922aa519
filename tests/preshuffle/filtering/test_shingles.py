"""The sketch of a text, its buckets, and the similarity of two."""

import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from preshuffle.filtering.shingles import sketch_texts
from preshuffle.formats.sketches import Sketches, similarity
from preshuffle.planning.bands import buckets_of
from tests import reference
from tests.corpus import make_texts
from tests.near import changed, page

CHINESE = "天地玄黄,宇宙洪荒。日月盈昃,辰宿列张。寒来暑往,秋收冬藏。"


def sketches(texts):
    return Sketches.of(pa.table({"sketch": sketch_texts(texts)[1]}))


def assert_as_the_reference(texts):
    words, found = sketch_texts(texts)
    assert found.to_pylist() == list(map(reference.sketch, texts))
    assert words.tolist() == [len(reference.words_of(text)) for text in texts]


def test_the_sketch_and_the_buckets_are_pinned():
    texts = ["The quick brown fox jumps over the lazy dog.", "two words", CHINESE, page(2000, 0)]
    found = sketch_texts(texts)[1].to_pylist()
    assert [(len(each), each[0], each[-1]) for each in found] == [
        (5, 855197934, 2467479542),
        (1, 3808959431, 3808959431),
        (15, 494604400, 4037223869),
        (256, 27594, 568741929),
    ]
    buckets = [buckets_of(sketches(texts), t).sum() for t in (0.8, 0.7, 0.6, 0.5)]
    assert buckets == [
        1720958948742405860,
        4008519979929125569,
        9657169546233910837,
        7834250120890777452,
    ]


@given(st.lists(st.text(st.sampled_from("aB1 \n_.éE\u0301ßﬁ天地ไทย\ufe0f🙂\0"), max_size=60)))
def test_any_texts_give_the_reference_sketches(texts):
    assert_as_the_reference(texts)


def test_so_do_long_and_repetitive_ones():
    chinese = "".join(chr(0x4E00 + n * n % 4999) for n in range(70_000))
    repeating = page(100, 1) + " " + page(200, 2) * 40
    assert_as_the_reference(["short", page(14_000, 0), "", chinese, repeating, *make_texts(50)])


@pytest.mark.parametrize("threshold", [0.5, 0.65, 0.7, 0.8, 1])
def test_buckets_are_those_of_the_reference(threshold):
    texts = [page(words, words) for words in (1, 5, 6, 9, 40, 259, 260, 261, 3000)]
    expected = [reference.buckets_of(text, threshold) for text in texts]
    assert buckets_of(sketches(texts), threshold).tolist() == expected


def test_case_spacing_wrapping_and_punctuation_make_no_difference():
    text = "int main(void) { return the_answer(42); } // Straße " + CHINESE
    other = "INT  main\r\n(VOID)\n{return The-Answer [42]} STRASSE\n" + " ".join(CHINESE)
    first, second = sketch_texts([text, other])[1].to_pylist()
    assert first == second != []


@pytest.mark.parametrize(("words", "error"), [(30, 0), (240, 0), (1500, 0.11)])
def test_similarity_is_exact_for_short_texts_and_close_for_long_ones(words, error):
    choose = random.Random(0)
    left = [page(words, seed) for seed in range(30)]
    right = [changed(text, words * n // 600, choose) for n, text in enumerate(left)]
    found, pairs = similarity(sketches(left), sketches(right)), [*zip(left, right, strict=True)]
    assert found.tolist() == [reference.similarity(*map(reference.sketch, p)) for p in pairs]
    exact = [reference.jaccard(*map(reference.shingles_of, pair)) for pair in pairs]
    assert np.abs(found - exact).max() <= error
