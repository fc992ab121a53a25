import io
import json
import pathlib
import stat
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th

from sb3_polyak.archive import add_state, open_archive, read_state, write_archive


def make_archive(state):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("data", "{}")
    add_state(archive, state)
    return archive


def test_arrays_and_tensors_round_trip_inside_dicts_and_lists(tmp_path):
    weights = th.arange(6.0, requires_grad=True).view(2, 3).T
    structured = np.ones(2, [("image", np.uint8, (2, 2)), ("index", np.int64)])
    moments = [th.tensor(3), {"mask": th.tensor([True, False])}, [np.arange(2), None]]
    state = {"weights": weights, "observations": structured, "moments": moments, "count": np.int64(4)}
    write_archive(tmp_path / "model", make_archive(state))

    loaded = read_state(tmp_path / "model")
    th.testing.assert_close([loaded["weights"], *loaded["moments"][:2]], [weights, *moments[:2]], rtol=0, atol=0)
    np.testing.assert_array_equal(loaded["observations"], structured, strict=True)
    assert (loaded["moments"][2][0].tolist(), loaded["moments"][2][1], loaded["count"]) == ([0, 1], None, 4)
    assert isinstance(loaded["moments"][2][0], np.ndarray)
    with open_archive(tmp_path / "model") as archive:
        assert json.loads(archive.read("learning_state.json"))["weights"] == {"tensor": "weights"}


def test_keys_that_resemble_paths_or_markers_round_trip():
    state = {
        "a/b": np.array(1),
        "a": {"b": np.array(2)},
        "file": np.array(3),
        "c": {"tensor": np.array(4)},
        "d": {"array": np.array(5)},
    }
    assert read_state(make_archive(state)) == state


def test_file_without_tensors_from_an_earlier_release_is_readable():
    archive, arrays = io.BytesIO(), io.BytesIO()
    np.savez(arrays, **{"critic/weights": np.arange(3.0)})
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("learning_state.json", '{"critic": {"weights": {"array": "critic/weights"}}, "sizes": [1, 2]}')
        file.writestr("learning_state.npz", arrays.getvalue())
    np.testing.assert_equal(read_state(archive), {"critic": {"weights": np.arange(3.0)}, "sizes": [1, 2]})


@pytest.mark.parametrize("target_exists", [False, True])
def test_two_threads_can_write_to_the_same_path(target_exists, tmp_path, monkeypatch):
    path, barrier, replace = tmp_path / "model.zip", threading.Barrier(2), pathlib.Path.replace
    if target_exists:
        path.touch()

    def replace_after_both_writes(source, target):
        barrier.wait(timeout=30)
        return replace(source, target)

    monkeypatch.setattr(pathlib.Path, "replace", replace_after_both_writes)
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(write_archive, [path] * 2, [make_archive({"index": index}) for index in range(2)]))
    assert read_state(path) in ({"index": 0}, {"index": 1})
    assert list(tmp_path.iterdir()) == [path]


def test_overwriting_preserves_the_file_mode(tmp_path):
    path = tmp_path / "model.zip"
    path.touch()
    path.chmod(0o640)
    write_archive(path, make_archive({}))
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_failed_write_preserves_the_existing_file(tmp_path):
    class FailingBuffer(io.BytesIO):
        def getbuffer(self):
            raise OSError("No space left on device")

    path = tmp_path / "model.zip"
    write_archive(path, make_archive({"version": 1}))
    with pytest.raises(OSError, match="No space"):
        write_archive(path, FailingBuffer())
    assert read_state(path) == {"version": 1}
    assert list(tmp_path.iterdir()) == [path]


def test_invalid_zip_file_raises_value_error():
    with pytest.raises(ValueError, match="not a saved model"):
        read_state(io.BytesIO(b"text"))
