import json
import os
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from preshuffle.errors import UsageError
from preshuffle.tokenizing.resolve import resolve_tokenizer
from preshuffle.tokenizing.settings import TokenizerSettings
from tests.servers import WebServer

BERT = "google-bert/bert-base-uncased"
LAUNCH = """
import sys
from preshuffle.errors import PreshuffleError
from preshuffle.tokenizing.resolve import resolve_tokenizer
from preshuffle.tokenizing.settings import TokenizerSettings
try:
    spec, _ = resolve_tokenizer(TokenizerSettings())
    print(spec.hash, spec.suffix)
except PreshuffleError as error:
    print(error)
print(sorted({"transformers", "tokenizers", "gigatoken", "tokie"} & set(sys.modules)))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    # The Hub's cache would otherwise follow ours, and be downloaded anew by each launch.
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def resolve(own=False, **settings):
    return resolve_tokenizer(TokenizerSettings(**settings), "reference", own_special_tokens=own)


def launch(**environment):
    done = subprocess.run(
        [sys.executable, "-c", LAUNCH], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.stderr == ""
    return done.stdout.splitlines()


def test_pythia():
    spec, _ = resolve()
    assert (spec.prefix, spec.suffix, spec.highest_id) == ((), (0,), 50276)
    assert (spec.engine, spec.special_ids, len(spec.revision)) == ("reference", (0, 1), 40)
    spec, _ = resolve(bos="<|padding|>", eos="none", tokenizer_revision=spec.revision)
    assert (spec.prefix, spec.suffix, spec.eos_id) == ((1,), (), 0)


def test_an_eos_that_only_the_model_config_names():
    assert resolve(tokenizer="openai-community/gpt2")[0].suffix == (50256,)


def test_own_special_tokens():
    spec, _ = resolve(own=True, tokenizer=BERT)
    assert (spec.prefix, spec.suffix) == ((101,), (102,))
    assert (spec.eos_id, spec.pad_id, spec.mask_id) == (None, 0, 103)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": BERT}, "no EOS token; set --eos"),
        ({"eos": "<nope>"}, "no token '<nope>'; set --eos"),
        ({"bos": "<nope>"}, "no token '<nope>'; set --bos"),
        ({"tokenizer": "./absent/tokenizer.json"}, "no tokenizer found"),
        ({"tokenizer": "not a name"}, "no tokenizer found"),
        ({"tokenizer": ".", "tokenizer_revision": "main"}, "--tokenizer-revision"),
        ({"tokenizer": __file__}, "not a valid tokenizer.json"),
    ],
)
def test_mistakes_get_one_line(settings, message):
    with pytest.raises(UsageError, match=message) as caught:
        resolve(**settings)
    assert "\n" not in str(caught.value)


def test_a_file_loses_its_padding_truncation_and_dropout(tmp_path):
    _, clean = resolve()
    tokenizer = Tokenizer.from_buffer(clean)
    tokenizer.enable_padding(length=9)
    tokenizer.enable_truncation(3)
    tokenizer.model.dropout = 0.5
    path = tmp_path / "tokenizer.json"
    tokenizer.save(str(path))
    with pytest.raises(UsageError, match="--eos"):
        resolve(tokenizer=str(path))
    config = {"eos_token": {"content": "<|padding|>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    for name in (str(path), str(tmp_path), path.as_uri()):
        spec, data = resolve(tokenizer=name)
        assert (spec.suffix, spec.revision, data == clean) == ((1,), None, True)


def test_a_folder_without_a_tokenizer_json(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    spec, _ = resolve(own=True, tokenizer=str(tmp_path))
    assert (spec.prefix, spec.suffix, spec.highest_id) == ((2,), (3,), 6)


def test_a_warm_launch_loads_no_engine_and_works_offline():
    cold = launch()
    assert cold[1] == "['gigatoken', 'tokenizers']"
    assert launch(HF_HUB_OFFLINE="1") == [cold[0], "[]"]


def test_offline_without_the_files(tmp_path):
    assert "cannot reach the Hub" in launch(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))[0]


class Mirror(WebServer):
    """Serves `folder` as any model. Its 404 has none of the Hub's headers, like many a mirror's."""

    failing = None

    def answer(self, request, body):
        name = request.path.rpartition("/")[2]
        if self.failing and name == "tokenizer_config.json":
            return self.failing, {"Retry-After": "0"}, b""
        status, headers, data = self._file(request, name)
        return status, headers | ({"X-Repo-Commit": "a" * 40} if data else {}), data


@pytest.mark.parametrize("status", [429, 520])
def test_a_file_that_the_hub_fails_to_send_is_not_taken_for_absent(tmp_path, status):
    (tmp_path / "tokenizer.json").write_bytes(resolve()[1])
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|padding|>"}')
    with Mirror(tmp_path) as mirror:
        hub = {"HF_ENDPOINT": mirror.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        mirror.failing = status
        assert "cannot reach the Hub" in launch(**hub)[0]
        mirror.failing = None
        assert launch(**hub)[0].endswith(" (1,)")


def test_a_damaged_or_unwritable_cache_is_harmless(cache, monkeypatch):
    expected = resolve()
    (entry,) = (cache / "preshuffle" / "tokenizers").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"endoftext", b"endoftest"))
    assert resolve() == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    assert resolve() == expected
