"""The settings that say what becomes of a document's text before and after it is tokenized."""

from dataclasses import dataclass
from typing import Literal

from preshuffle.errors import UsageError
from preshuffle.options import Group, option


@dataclass(frozen=True, kw_only=True)
class SegmentSettings(Group):
    """Sentences and Chinese words."""

    split_sentences: bool = option(
        False, "Store each sentence as a sequence of its own, as BERT and ERNIE need."
    )
    chinese: bool = option(
        False,
        "With --split-sentences, split at line breaks, not by English rules.",
    )
    cn_whole_word_segment: bool = option(
        False,
        "Mark every token of a Chinese word but the first with ##, for whole-word masking. It "
        "needs a WordPiece tokenizer, and saves the grown vocabulary in PREFIX_tokenizer/.",
    )
    cn_seg_func: Literal["jieba", "lac", "seg"] = option(
        "jieba", "What finds the words. lac and seg, the modes of LAC, are refused."
    )
    cn_splited: bool = option(
        False, "The text is already cut into words, and the delimiters between them are removed."
    )
    cn_split_dimer: str = option(" ", "The delimiter of --cn-splited text.")
    strip: bool = option(
        False, "Remove the white space around each document or sentence, as PaddleNLP does."
    )
    max_repeated_len: int | None = option(
        None,
        "Replace a run of more than N equal characters, line breaks excepted, with one. PaddleNLP "
        "does so at 100.",
        minimum=1,
        maximum=2**30,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cn_split_dimer:
            raise UsageError("--cn-split-dimer needs at least one character")
        if self.finds_words and self.cn_seg_func != "jieba":
            raise UsageError(
                f"--cn-seg-func {self.cn_seg_func} needs LAC, which is not supported; use jieba, "
                "or segment the text beforehand and pass --cn-splited"
            )

    @property
    def finds_words(self) -> bool:
        return self.cn_whole_word_segment and not self.cn_splited

    @property
    def finds_sentences(self) -> bool:
        return self.split_sentences and not self.chinese

    @property
    def takes_text_as_it_is(self) -> bool:
        return not (
            self.split_sentences
            or self.cn_whole_word_segment
            or self.strip
            or self.max_repeated_len
        )
