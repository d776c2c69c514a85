from concurrent.futures import ThreadPoolExecutor, wait

from featmem.vault.locks import Locks


def test_a_writer_waits_out_a_short_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("featmem.vault.locks._PATIENCE", 60)

    def write():
        with Locks(tmp_path).writing():
            return "written"

    with ThreadPoolExecutor(1) as other:
        with Locks(tmp_path).writing():
            second = other.submit(write)
            assert not wait([second], timeout=0.2).done
        assert second.result() == "written"
