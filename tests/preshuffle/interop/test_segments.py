import pytest
from hypothesis import given
from hypothesis import strategies as st

from preshuffle.interop.tokenize.segments import collapse_runs, cut_document, find_words
from preshuffle.interop.tokenize.settings import SegmentSettings

_PARTS = st.sampled_from(["Dr.", " ", "\n", "\r\n", ". ", "?", '"', "(", "It is", "東京。", "🙂"])


@given(st.lists(_PARTS | st.text(max_size=3)).map("".join), st.booleans())
def test_sentences_add_up_to_the_document(text, chinese):
    settings = SegmentSettings(split_sentences=True, chinese=chinese)
    assert "".join(cut_document(text, settings)) == text


def test_only_longer_runs_collapse_and_never_line_breaks():
    assert collapse_runs("aaa bbbb\n\n\n\n", 3) == "aaa b\n\n\n\n"


@pytest.mark.parametrize(("spaces", "left"), [(1, 0), (2, 0), (3, 1), (4, 1), (5, 2)])
def test_two_empty_fields_restore_a_delimiter(spaces, left):
    words = find_words("a" + " " * spaces + "b", SegmentSettings(cn_splited=True))
    assert words == ["a", *" " * left, "b"]
