"""A dataset's tokenizer/ in AutoTokenizer."""

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import pipeline
from tests.conftest import download_tokenizer
from tests.preshuffle.tokenizing.test_sentencepiece import model

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "changes", "new_roles"),
    [
        ("EleutherAI/pythia-70m", {}, {}),
        ("EleutherAI/pythia-70m", {"eos": "Ċ"}, {}),
        (CHAT, {"eos": "<|endoftext|>"}, {"eos_token": "<|endoftext|>"}),
        (
            "google-bert/bert-base-uncased",
            {"packing": "truncate"},
            {"bos_token": "[CLS]", "eos_token": "[SEP]"},
        ),
    ],
)
def test_it_has_the_originals_ids_and_the_datasets_special_tokens(
    settings_for, shards, texts, tmp_path, name, changes, new_roles
):
    folder = download_tokenizer(name)
    manifest = pipeline.build(settings_for(tokenizer=folder, **changes))
    original, saved = map(AutoTokenizer.from_pretrained, [folder, tmp_path / "out/tokenizer"])
    assert saved.special_tokens_map == original.special_tokens_map | new_roles
    assert (len(saved), set(saved.all_special_ids)) == (
        len(original),
        {*manifest.tokenizer.special_ids},
    )
    samples = [*texts[:50], f"a {saved.eos_token} Ċ b"]
    reference = Tokenizer.from_file(f"{folder}/tokenizer.json")
    assert saved(samples).input_ids == [reference.encode(text).ids for text in samples]
    again = settings_for(tokenizer=tmp_path / "out/tokenizer", output=tmp_path / "again", **changes)
    rebuilt = pipeline.build(again)
    assert (rebuilt.content_hash, rebuilt.tokenizer.hash) == (
        manifest.content_hash,
        manifest.tokenizer.hash,
    )


def test_a_sentencepiece_model_keeps_its_own_ids(settings_for, shards, texts, tmp_path):
    (tmp_path / "x.model").write_bytes(model("llama"))
    manifest = pipeline.build(settings_for(tokenizer=tmp_path / "x.model"))
    saved = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    assert (saved.unk_token_id, saved.bos_token_id, saved.eos_token_id) == (0, 1, 2)
    samples = [*texts[:50], "    return"]
    ids = saved(samples, add_special_tokens=False).input_ids
    assert ids == SentencePieceProcessor(model_proto=model("llama")).encode(samples)
    again = settings_for(tokenizer=tmp_path / "out/tokenizer", output=tmp_path / "again")
    assert pipeline.build(again).content_hash == manifest.content_hash
