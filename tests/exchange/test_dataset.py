import copy

import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import DataLoader

import featmem
from featmem import SupersededError, UsageError
from featmem.memory.memory import vault_of
from tests.support import bare_memory, blobs, stored

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:This process .* is multi-threaded"
)


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setattr("featmem.memory.arrays.CHUNK_BYTES", 1024)
    memory = bare_memory(tmp_path / "memory")
    features, labels = blobs(["b", "a", "c"], 100)
    memory.write(features, labels=[None, *labels[1:]], patients=[str(n // 5) for n in range(300)])
    memory.erase(patient="3")
    return memory


def records_read(memory):
    return sum(e.counts["records"] for e in featmem.audit_log(memory, action="read").entries)


def test_the_array_holds_what_read_streams(memory):
    array = memory.array()
    assert records_read(memory) == 295
    expected = np.array(stored(memory, "features"))
    assert isinstance(array, zarr.Array)
    assert (array.shape, array.dtype) == ((295, 16), np.float16)
    assert np.array_equal(array[:], expected)
    assert np.array_equal(array.oindex[[294, 0, 40], 2:5], expected[[294, 0, 40], 2:5])
    assert np.array_equal(memory.array(classes="c")[:], expected[-100:])
    assert memory.array(episode=7)[:].shape == (0, 16)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1


def test_the_array_outlives_commits_but_not_its_records(memory):
    expected = np.array(stored(memory, "features"))
    array, others = memory.array(), memory.array(classes="c")
    assert not vault_of(memory).locks.has_readers()
    memory.write(expected[:3])
    assert np.array_equal(array[:], expected)
    memory.erase(patient="4")
    with pytest.raises(SupersededError, match="erased"):
        array[-1]
    assert np.array_equal(others[:], expected[-100:])
    memory.close()
    with pytest.raises(UsageError, match="closed"):
        others[0]


@pytest.mark.parametrize(("start", "workers"), [(None, 0), ("fork", 3), ("spawn", 2)])
def test_each_record_comes_once_a_pass(memory, start, workers):
    if start not in (None, *torch.multiprocessing.get_all_start_methods()):
        pytest.skip(f"this system cannot {start}")
    dataset = featmem.FeatureDataset(memory, shuffle=True)
    settings = {"multiprocessing_context": start, "persistent_workers": workers > 0}
    loader = DataLoader(dataset, batch_size=32, num_workers=workers, **settings)
    passes = [list(loader)]
    assert not vault_of(memory).locks.has_readers()
    memory.write(blobs(["late"], 1)[0])
    passes.append(list(loader))
    assert records_read(memory) == 2 * len(dataset) == 590
    assert not torch.equal(passes[0][0]["id"], passes[1][0]["id"])
    for batches in passes:
        assert len(set(batches[0]["label"].tolist())) >= 3
        items = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        order = items["id"].argsort()
        assert items["id"][order].tolist() == stored(memory, "ids")[:-1]
        assert np.array_equal(items["features"][order], stored(memory, "features")[:-1])
        names = [[*dataset.classes, None][number] for number in items["label"][order]]
        assert names == stored(memory, "labels")[:-1]


def test_findings_and_filters(tmp_path):
    memory = bare_memory(tmp_path / "memory", multi_label=True)
    labels = [{"b": True, "a": False}, {"c": True}, None]
    memory.write(blobs(["x"], 3)[0], labels=labels, split=["test", "train", "test"])
    dataset = featmem.FeatureDataset(memory, split="test")
    assert dataset.classes == ["a", "b", "c"]
    assert [item["label"].tolist() for item in dataset] == [[0, 1, -1], [-1, -1, -1]]
    assert not list(featmem.FeatureDataset(memory, episode=7, shuffle=True))


def test_an_erasure_stops_a_pass(memory):
    items = iter(featmem.FeatureDataset(memory, shuffle=True))
    next(items)
    memory.erase(patient="50")
    with pytest.raises(SupersededError, match="erased"):
        list(items)


def test_the_key_cannot_be_saved(memory, tmp_path):
    for holder in (featmem.FeatureDataset(memory), memory.array()):
        with pytest.raises(UsageError, match="holds the memory's key"):
            torch.save(holder, tmp_path / "saved.pt")
        with pytest.raises(UsageError, match="holds the memory's key"):
            copy.deepcopy(holder)
