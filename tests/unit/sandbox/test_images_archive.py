import hashlib
import json
import os
import tarfile
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.sandbox.images import Directory, File, Image, Symlink, write_archive
from gpuyard.sandbox.images.archive import write_layer


def read(path):
    """Each image's config and files, by reference, with every digest and size checked."""
    images = {}
    with tarfile.open(path) as archive:

        def blob(descriptor):
            name = "blobs/" + descriptor["digest"].replace(":", "/")
            content = archive.extractfile(name).read()
            assert f"sha256:{hashlib.sha256(content).hexdigest()}" == descriptor["digest"]
            assert len(content) == descriptor["size"]
            return archive.extractfile(name)

        for descriptor in json.load(archive.extractfile("index.json"))["manifests"]:
            manifest, files = json.load(blob(descriptor)), {}
            for layer in manifest["layers"]:
                with tarfile.open(fileobj=blob(layer)) as tar:
                    files |= {f"/{member.name}": entry(tar, member) for member in tar}
            config = json.load(blob(manifest["config"]))["config"]
            images[descriptor["annotations"]["io.containerd.image.name"]] = (config, files)
    return images


def entry(tar, member):
    if member.issym():
        return Symlink(member.linkname)
    if member.isdir():
        return Directory(member.mode)
    return File(tar.extractfile(member).read(), member.mode)


names = st.text("abé ", min_size=1, max_size=120)
entries = st.builds(File, st.binary()) | st.builds(Symlink, names) | st.just(Directory(0o1777))


@given(st.dictionaries(names.map("/top/{}".format), entries, min_size=1))
def test_entries_come_back_unchanged_whatever_their_order(tmp_path_factory, layer):
    one, other = (tmp_path_factory.getbasetemp() / name for name in ("one.tar", "other.tar"))
    write_archive(one, Image("a.test/a:1", [layer]))
    write_archive(other, Image("a.test/a:1", [dict(reversed(layer.items()))]))
    assert read(one)["a.test/a:1"][1] == {"/top": Directory(), **layer}
    assert one.read_bytes() == other.read_bytes()


def test_a_host_directory_keeps_its_links_but_not_its_times_or_private_modes(tmp_path):
    tree = tmp_path / "tree"
    (tree / "empty").mkdir(parents=True)
    (tree / "run").touch(0o700)
    (tree / "data").touch(0o600)
    (tree / "loop").symlink_to(".")
    write_archive(tmp_path / "one.tar", Image("a.test/a:1", [{"/app": tree}]))
    os.utime(tree / "data", (5, 5))
    write_archive(tmp_path / "other.tar", Image("a.test/a:1", [{"/app": tree}]))
    assert (tmp_path / "one.tar").read_bytes() == (tmp_path / "other.tar").read_bytes()
    assert read(tmp_path / "one.tar")["a.test/a:1"][1] == {
        "/app": Directory(),
        "/app/data": File(b"", 0o644),
        "/app/empty": Directory(),
        "/app/loop": Symlink("."),
        "/app/run": File(b"", 0o755),
    }


def test_images_have_their_own_configs_and_share_a_layer(tmp_path):
    layer = {"/big": File(bytes(100_000))}
    write_layer(tmp_path / "layer.tar", layer)
    write_archive(
        tmp_path / "both.tar",
        Image("a.test/a:1", [layer], ["/big"], ["-x"], env={"A": "b=c"}, user="7:7"),
        Image("a.test/b:1", [tmp_path / "layer.tar"]),
    )
    images = read(tmp_path / "both.tar")
    config = {"Entrypoint": ["/big"], "Cmd": ["-x"], "Env": ["A=b=c"], "User": "7:7"}
    assert images["a.test/a:1"] == (config, layer)
    assert images["a.test/b:1"] == ({"Entrypoint": [], "Cmd": [], "Env": [], "User": ""}, layer)
    assert (tmp_path / "both.tar").stat().st_size < 200_000


def test_a_large_file_is_streamed(tmp_path):
    size = 32 << 20
    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", size)
    tracemalloc.start()
    write_archive(tmp_path / "a.tar", Image("a.test/a:1", [{"/large": tmp_path / "large"}]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 4 < size < (tmp_path / "a.tar").stat().st_size


def test_a_layer_that_could_not_be_unpacked_is_refused(tmp_path):
    with pytest.raises(ValueError, match="/lib has entries below it"):
        write_layer(tmp_path / "a.tar", {"/lib": Symlink("usr/lib"), "/lib/a": File(b"")})
    with pytest.raises(ValueError, match="absent"):
        write_layer(tmp_path / "a.tar", {"/a": tmp_path / "absent"})
