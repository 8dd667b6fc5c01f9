"""`load_quantized` on a name from the hub. No test reaches the network."""

import shutil

import huggingface_hub
import pytest
from folders import Folder
from huggingface_hub.utils import filter_repo_objects

from tile_dsl import TileError
from tile_ops import load_quantized

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    repository = tmp_path / "cache" / "models--owner--tiny"
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    return repository


@pytest.fixture
def remote(tmp_path, cache, monkeypatch):
    """A folder whose files reach the cache only when they are asked for."""

    def download(name, revision, allow_patterns, ignore_patterns, local_files_only):
        files = [str(file.relative_to(folder)) for file in folder.rglob("*.*")]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            shutil.copy(folder / file, snapshot)
        return str(snapshot)

    folder, snapshot = tmp_path / "remote", cache / "snapshots" / NEW
    (folder / "original").mkdir(parents=True)
    snapshot.mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return folder


def test_each_revision_is_found_in_the_cache_of_huggingface_hub(cache):
    folders = {}
    for branch, commit in (("main", NEW), ("old", OLD)):
        folders[commit] = Folder(cache / "snapshots" / commit)
        folders[commit].write(shards=2)
        (cache / "refs" / branch).write_text(commit)
    for revision, commit in ((None, NEW), ("old", OLD)):
        model = load_quantized("owner/tiny", revision=revision)
        folders[commit].assert_loaded(model)
    assert model.name_or_path == "owner/tiny"
    with pytest.raises(TileError, match="'owner/tiny', which is not a folder, and .* its `revision` 'other'"):
        load_quantized("owner/tiny", revision="other")


@pytest.mark.parametrize("shards", [1, 2])
def test_only_the_files_that_are_read_are_fetched(cache, remote, shards):
    folder = Folder(remote)
    needed = {file.name for file in folder.write(shards).glob("*.*")}
    spare = ["pytorch_model.bin", "modeling.py", "original/weights.safetensors", "adapter_model.safetensors"]
    for name in spare + ["consolidated.safetensors"] * (shards > 1):
        (remote / name).touch()
    folder.assert_loaded(load_quantized("owner/tiny"))
    assert {file.name for file in cache.rglob("*.*")} == needed


def test_a_refused_model_costs_no_download_of_weights(cache, remote):
    Folder(remote, {"quant_method": "aqlm"}).write()
    with pytest.raises(TileError, match="quant_method as 'aqlm'"):
        load_quantized("owner/tiny")
    assert [file.name for file in cache.rglob("*.*")] == ["config.json"]


def test_a_repository_of_pickles(remote):
    (Folder(remote).write() / "model.safetensors").rename(remote / "pytorch_model.bin")
    with pytest.raises(TileError, match="`owner/tiny` on the hub holds no safetensors file"):
        load_quantized("owner/tiny")


def test_a_local_folder_comes_first(tmp_path):
    (tmp_path / "owner").mkdir()
    folder = Folder(tmp_path / "owner" / "tiny")
    folder.write()
    folder.assert_loaded(load_quantized("owner/tiny"))
    with pytest.raises(TileError, match="`revision` is given, but `owner/tiny` is a local folder"):
        load_quantized("owner/tiny", revision="main")
