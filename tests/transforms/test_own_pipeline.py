"""The transforms inside someone else's pipeline."""

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

import pipeline
import preshuffle
import transforms
from tests.corpus import file_bytes, write_shards
from transforms import TokenizeShards, TokenizeTexts, WriteDataset


def test_texts_from_a_pcollection_mix_with_shards(built, texts, settings_for, tmp_path):
    write_shards(tmp_path / "in", texts[:100])
    job = pipeline.prepare(settings_for(block_size=0.01))
    with beam.Pipeline(FnApiRunner()) as root:
        own = root | beam.Create([*texts[100:], ""]) | TokenizeTexts(job)
        finished = (own, root | TokenizeShards(job)) | beam.Flatten() | WriteDataset(job)
        assert_that(finished, equal_to([str(tmp_path / "out")]))
    assert file_bytes(tmp_path / "out/data") == file_bytes(built / "data")
    assert preshuffle.verify(tmp_path / "out").accounts.documents.dropped == {"empty_text": 1}


def test_texts_need_no_input(built, texts, settings_for, tmp_path):
    job = pipeline.prepare(settings_for(input=()))
    with beam.Pipeline(FnApiRunner()) as root:
        root | beam.Create(texts) | TokenizeTexts(job) | WriteDataset(job)
    assert file_bytes(tmp_path / "out/data") == file_bytes(built / "data")


def test_mistakes_show_at_construction(settings_for):
    with pytest.raises(TypeError, match=r"pipeline\.prepare, not Settings"):
        WriteDataset(settings_for())
    with pytest.raises(ValueError, match="no order"):
        TokenizeTexts(pipeline.prepare(settings_for(input=(), shuffle="none")))


def test_the_stages_of_a_build_can_be_wired_by_hand(built, shards, settings_for, tmp_path):
    """These keys are released."""
    job = pipeline.prepare(settings_for())
    with beam.Pipeline(FnApiRunner()) as root:
        receipts = root | TokenizeShards(job)
        selected = receipts | transforms.SelectDocuments(job)
        schedule = selected["schedule"]
        inputs = {"documents": selected["documents"], "schedule": schedule}
        plan = (stream := inputs | transforms.ShuffleDocuments(job))["plan"]
        packed = {"pieces": stream["pieces"], "plan": plan} | transforms.PackSequences(job)
        inputs = {"spans": packed["spans"], "census": selected["census"], "plan": plan}
        parts = inputs | transforms.AssembleRows(job)
        chunks = {"parts": parts, "plan": plan} | transforms.WriteChunks(job)
        reports = (receipts, stream["reports"], packed["reports"], chunks) | beam.Flatten()
        {"reports": reports, "schedule": schedule, "plan": plan} | transforms.WriteManifest(job)
    assert file_bytes(tmp_path / "out/data") == file_bytes(built / "data")
