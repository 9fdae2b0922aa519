"""datatrove's reader, which nanotron uses, on our export."""

import pytest
from datatrove.utils.dataset import DatatroveFolderDataset
from tokenizers import Tokenizer, models, pre_tokenizers

import pipeline
from tests.corpus import read_rows, write_shards


def read(folder, **options):
    names = sorted(folder.glob("*.ds.metadata"))
    (size,) = {name.read_text().splitlines()[0].split("|")[1] for name in names}
    dataset = DatatroveFolderDataset(str(folder), seq_len=32, token_size=int(size), **options)
    return [dataset[number] for number in range(len(dataset))]


@pytest.mark.parametrize("part_size", [64, 0.001])
def test_datatrove_reads_our_rows_and_their_documents(succeed, built, rows, tmp_path, part_size):
    succeed("export", built, "--format=nanotron", "--output", tmp_path, "--part-size", part_size)
    by_index = read(tmp_path, return_positions=True)
    assert [sample["input_ids"].tolist() for sample in by_index] == rows
    by_eos = read(tmp_path, return_positions=True, positions_from_eos_token_id=0)
    assert [s["positions"].tolist() for s in by_index] == [s["positions"].tolist() for s in by_eos]
    assert any(sample["positions"][-1] < 32 for sample in by_index)


def test_datatrove_reads_ids_of_four_bytes(succeed, settings_for, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(named := tmp_path / "a|b.json"))
    write_shards(tmp_path / "in", [f"w{69_000 + n} w{n}" for n in range(500)])
    pipeline.build(settings_for(tokenizer=named, eos="w0"))
    succeed("export", tmp_path / "out", "--format=nanotron", "--output", tmp_path / "ds")
    assert [s["input_ids"].tolist() for s in read(tmp_path / "ds")] == read_rows(tmp_path / "out")
