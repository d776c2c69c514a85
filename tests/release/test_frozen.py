"""What a released featmem stored still opens, whole. Mend the code, never these fixtures."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import featmem
from tests.release.frozen import FROZEN, PASSPHRASE, observe, observe_default_recipe

EXPECTED = json.loads((FROZEN / "expected.json").read_text())
EACH_MEMORY = pytest.mark.parametrize("name", ["vector", "map"])


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN, tmp_path / "frozen"))


def opened(name, holder="recovery"):
    return featmem.open(name, home=f"homes/{holder}", passphrase=PASSPHRASE)


def assert_close(features, expected):
    assert np.linalg.norm(np.subtract(features, expected)) < 0.01 * np.linalg.norm(expected)


def test_the_fixtures_are_those_that_were_released():
    files = sorted(p.relative_to(FROZEN).as_posix() for p in FROZEN.rglob("*") if p.is_file())
    digest = hashlib.sha256(
        b"".join(name.encode() + (FROZEN / name).read_bytes() for name in files)
    )
    assert digest.hexdigest() == "2da2a5842027c789f2d326c63403b0982b1ba3a0a34bfdc1837c04b4a28f6b4c"


@EACH_MEMORY
@pytest.mark.parametrize("holder", ["founder", "recovery"])
def test_each_holder_finds_the_memory_sound(name, holder):
    with opened(name, holder) as memory:
        assert featmem.audit_verify(memory).ok
        assert [h.name for h in featmem.key_list(memory)] == ["founder", "recovery"]
        assert len(featmem.audit_log(memory, action="erase").entries) == 1


@EACH_MEMORY
def test_features_and_every_learners_predictions_are_the_same(name):
    with opened(name) as memory:
        found, expected = observe(memory), EXPECTED[name]
    for part in ("records", "counts", "versions", "unfamiliar"):
        assert found[part] == expected[part]
    assert {version[2] for version in found["versions"]} == {"transformer", "branch", "ridge"}
    for today, then in zip(found["on_features"], expected["on_features"], strict=True):
        np.testing.assert_allclose(today, then, rtol=1e-3)
    # Extraction is in bfloat16 on some CPUs and not on others.
    assert_close(found["extracted"], expected["extracted"])
    for today, then in zip(found["on_images"], expected["on_images"], strict=True):
        np.testing.assert_allclose(today, then, rtol=0, atol=0.03)


def test_the_default_recipe_gives_the_same_feature():
    found, expected = observe_default_recipe(), EXPECTED["default_recipe"]
    assert found["recipe"] == expected["recipe"]
    assert_close(found["feature"], expected["feature"])


@EACH_MEMORY
def test_files_pictures_patients_and_keys_still_find_their_records(name):
    for path in Path("images").glob("*_rows.*"):  # Other bytes, so only the picture matches.
        path.write_bytes(path.read_bytes() + bytes(8))
    Path("sheet.csv").write_text("accession,label\nA2rows,checks\n")
    with opened(name) as memory:
        again = featmem.ingest(memory, "images", labels="none", patient_from=r"(P\d+)_")
        assert (again.stored, again.duplicate, again.blocked, again.failed) == (0, 4, 2, 0)
        assert featmem.audit_trace(memory, patient="P003").record_count == 2
        assert featmem.label(memory, "sheet.csv").changed == 1


@EACH_MEMORY
def test_it_goes_on_learning_and_erasing(name):
    with opened(name) as memory:
        learned = featmem.update(memory, keep=2, epochs=1)
        assert learned.classes == ["checks", "columns", "rows"]
        erasure = featmem.erase(memory, patient="P002")
        assert erasure.erased == 2
        assert erasure.model > learned.model
        assert featmem.audit_verify(memory).ok


def test_the_bundle_brings_its_records_and_its_erasure():
    with opened("south", "south") as south:
        received = featmem.receive(south, "second.bundle")
        assert (received.records, received.erasures) == (20, 2)
        assert observe(south)["records"] == EXPECTED["south"]["records"]


def test_the_card_introduces_its_site():
    with opened("map") as memory, opened("vector") as north:
        [known] = featmem.peer_list(north)
        assert featmem.peer_add(memory, "south", "south.card").fingerprint == known.fingerprint


def test_the_backup_is_restored_with_the_receipts_erasure():
    shutil.rmtree("homes/recovery/witnesses")
    restored = featmem.restore(
        "backup", "restored", receipts=["receipt.json"], home="homes/recovery"
    )
    assert (restored.records, restored.erased) == (38, 2)


def test_the_exports_are_still_read():
    with opened("vector") as memory:
        assert featmem.audit_check_log("log.jsonl", memory_id=memory.id).ok
        [original] = memory.read()
    with opened("south", "south") as south:
        featmem.erase(south, all=True)
        featmem.import_features(south, "export.h5")
        [imported] = south.read()
    assert np.array_equal(imported.features, original.features)
    assert imported.labels == original.labels
