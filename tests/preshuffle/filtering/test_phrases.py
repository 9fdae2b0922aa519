import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from preshuffle.arrays import offsets
from preshuffle.filtering.phrases import Phrases
from tests.corpus import make_texts


def counts(forms, texts):
    bounds = offsets(np.array(list(map(len, texts))))
    found = Phrases(forms, range(len(forms))).find(memoryview(b"".join(texts)), bounds)
    return np.bincount(found.phrase[found.counted], minlength=len(forms)).tolist()


def strings(least, most):
    return st.lists(st.sampled_from(b"a\0\xff"), min_size=least, max_size=most).map(bytes)


@given(st.lists(strings(1, 4), min_size=1, max_size=6), st.lists(strings(0, 30), min_size=1))
def test_counts_are_those_of_python(forms, texts):
    assert counts(forms, texts) == [sum(text.count(form) for text in texts) for form in forms]


def test_a_very_long_phrase_must_match_from_its_start():
    end = bytes(range(256)) * 200
    assert counts([b"a" + end, b"b" + end, b"cc" + end], [b"c" + end + b"a" + end]) == [1, 0, 0]


def test_many_phrases_are_found_whole():
    texts = [text.encode() for text in make_texts(60)]
    forms = [text[start:][: 3 * start + 1] for text in texts for start in range(min(30, len(text)))]
    forms += [form[:-1] + b"#" for form in forms]
    assert counts(forms, texts) == [sum(text.count(form) for text in texts) for form in forms]
