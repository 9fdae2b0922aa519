"""`find` counts what a plain search of the documents does, as far as they were trained on."""

import random
from collections import Counter, defaultdict

import duckdb
import pytest

import pipeline
import preshuffle
from tests.corpus import make_texts, read_rows, write_shard, write_shards
from tests.twins import document_tokens, table


def passages(dataset, tokens, split, before=None):
    """Joins each pass of each document from its spans, wherever they meet or overlap."""
    runs = defaultdict(list)
    for span in sorted(table(dataset, "spans"), key=lambda span: span["offset"]):
        if span["split"] == split and (before is None or span["batch_idx"] < before):
            own, stop = runs[span["document"], span["epoch"]], span["offset"] + span["length"]
            if own and own[-1][1] >= span["offset"]:
                own[-1][1] = max(own[-1][1], stop)
            else:
                own.append([span["offset"], stop])
    return [tokens[n][a:b] for (n, _), own in runs.items() for a, b in own]


@pytest.mark.parametrize(
    "recipe",
    [
        {"steps": 150, "validation_fraction": 0.1},
        {"overlap": 0, "steps": 100},
        {"overlap": 5, "steps": 150},
        {"packing": "best-fit", "steps": 150},
        {"packing": "truncate", "steps": 50},
    ],
    ids=str,
)
def test_counts_equal_a_plain_search(recipe, tmp_path, settings_for, pythia, tokenizer):
    texts = [*make_texts(80, seed=2, longest=70), "ha " * 90, "aa" * 150]
    write_shards(tmp_path / "in", texts)
    manifest, choose = pipeline.build(settings_for(**recipe)), random.Random(1)
    assert manifest.passes > 1 or "packing" in recipe
    phrases = ["river", "e", " the ", "ha ha ", "aaa", "東京", "🙂", "nowhere"]
    for text in choose.choices(texts, k=150):
        phrases.append(text[choose.randrange(len(text)) :][: choose.randrange(1, 40)])
    tokens = document_tokens(tmp_path / "out", pythia, texts)
    for split, before in [
        ("train", None),
        ("train", 30),
        *[("validation", None)] * ("validation" in manifest.splits),
    ]:
        seen = [tokenizer.decode(ids) for ids in passages(tmp_path / "out", tokens, split, before)]
        found = preshuffle.find(tmp_path / "out", phrases, before, split=split, workers=1)
        expected = {phrase: sum(text.count(phrase) for text in seen) for phrase in phrases}
        # Which matches of "aaa" count in a run of a's depends on all of the run, however long.
        plain = [each for each in found if set(each.phrase) - set("ha ")]
        assert {e.phrase: e.count for e in plain} == {e.phrase: expected[e.phrase] for e in plain}
        assert all(abs(e.count - expected[e.phrase]) <= 0.2 * expected[e.phrase] + 1 for e in found)
        assert all(sum(each.batches.values()) == each.count for each in plain)
        assert any(each.cut for each in found) == (recipe.get("packing") != "truncate")


def test_spaces_ask_for_a_whole_word_where_the_tokenizer_drops_them(tmp_path, settings_for, bert):
    write_shard(tmp_path / "in/a.jsonl", ["So other theories bathe in The sea."] * 40)
    pipeline.build(settings_for(tokenizer=bert, eos="[SEP]", packing="truncate"))
    found = preshuffle.find(tmp_path / "out", ["the", " The", "the\n", " the "])
    assert [each.count for each in found] == [160, 80, 80, 40]


def test_a_cut_passage_is_marked_and_counts_with_its_later_half(tmp_path, settings_for, ask, cli):
    text = " ".join(f"w{n}" for n in range(200))
    write_shard(tmp_path / "in/a.jsonl", [text])
    pipeline.build(settings_for(shuffle="none", batch_size=1))
    phrase = "w30 w31 w32 w33"
    found = ask("find", tmp_path / "out", phrase)
    assert (found["matches"], found["cut"], found["first_step"]) == (1, 1, 3)
    ((hit),) = found["hits"]
    assert (hit["uid"], hit["cut"], hit["goes_on_in"]) == (1, True, 2) and phrase in hit["excerpt"]
    assert "cut, goes on in uid 2: a.jsonl:1" in cli("find", tmp_path / "out", phrase)[1]
    assert [preshuffle.find(tmp_path / "out", phrase, step)[0].count for step in (2, 3)] == [0, 1]


def test_many_phrases_give_a_table_for_duckdb(labelled, tmp_path, ask, cli):
    phrases = ["river stone", "東京", "nowhere", "=1;"]
    (tmp_path / "list").write_text("\r\n".join(phrases) + "\r\n\r\n", encoding="utf-8-sig")
    asked = [labelled, "--phrases", tmp_path / "list", "--before", 60]
    found = ask("find", *asked)
    assert [each["phrase"] for each in found] == phrases
    status, output, _ = cli("find", *asked, "--output", tmp_path / "counts.parquet")
    assert status == 0 and f"{found[1]['matches']} " in output.splitlines()[2]
    rows = duckdb.sql(
        f"select phrase, batch_idx, count from '{tmp_path}/counts.parquet'"
    ).fetchall()
    expected = preshuffle.find(labelled, phrases, 60)
    assert rows == [(e.phrase, *batch) for e in expected for batch in e.batches.items()] != []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["counts.parquet", "list"]
    assert "--overwrite" in cli("find", *asked, "--output", tmp_path / "counts.parquet")[2]
    assert "needs --output" in cli("find", *asked, "--runner=FlinkRunner")[2]


def test_bare_and_replayed_rows_are_read_with_a_tokenizer(
    built, shards, pythia, tokenizer, tmp_path, cli, ask
):
    assert (
        cli(
            "tokenize",
            "--input",
            shards,
            "--output-prefix",
            tmp_path / "p",
            "--tokenizer",
            pythia,
            "--append-eod",
        )[0]
        == 0
    )
    replay = ["replay", "--input", tmp_path / "p", "--steps=40", "--seq-length=32"]
    assert cli(*replay, "--batch-size=4", "--output", tmp_path / "plain")[0] == 0
    assert (
        cli(*replay, "--batch-size=4", "--output", tmp_path / "own", "--tokenizer", pythia)[0] == 0
    )
    texts = [tokenizer.decode(row, False) for row in read_rows(tmp_path / "plain")]
    in_rows = Counter(
        uid // 4 for uid, text in enumerate(texts) for _ in range(text.count("river stone"))
    )
    for dataset, name in ("own", None), ("plain", pythia), ("plain/data", pythia):
        dataset, flags = tmp_path / dataset, ["--tokenizer", name] if name else []
        (found,) = preshuffle.find(dataset, "river stone", tokenizer=name)
        assert found.count - found.cut == in_rows.total() > 0
        (shown,) = ask("show", dataset, "--uid=9", *flags)
        assert "".join(span["text"] for span in shown["spans"]) == texts[9]
        opened = preshuffle.Dataset(dataset)
        assert opened.decode(opened.batch(2), tokenizer=name) == texts[8:12]
        assert opened.decode(opened[9].tolist(), tokenizer=name) == texts[9]
        assert cli("detokenize", dataset, *flags)[0] == 0
        assert [row["text"] for row in table(dataset, "detokenized")] == texts
    assert preshuffle.verify(tmp_path / "own").format_version == 3
    assert "without spans/" in cli("find", built / "data", "river", "--tokenizer", pythia)[2]


def test_another_tokenizer_is_refused(built, bert):
    with pytest.raises(preshuffle.UsageError, match="is another"):
        preshuffle.find(built, "river", tokenizer=bert)


def test_trace_from_python(labelled, records):
    copy, kept = preshuffle.trace(labelled, id="id120")
    assert (copy.origin.dropped, copy.original.id, kept.origin.id) == ("duplicate", "id4", "id4")
    assert {e.origin.id for e in preshuffle.trace(labelled, text=records[4]["text"])} == {
        "id4",
        "id120",
    }
    assert preshuffle.trace(labelled, line="00.jsonl.zst:5") == [kept]
    assert preshuffle.trace(labelled, id="none") == []
