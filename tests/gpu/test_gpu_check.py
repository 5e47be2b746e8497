"""The GPU check runs to its end on the stand-in, which is not a GPU."""

import os
import shutil
import subprocess
from pathlib import Path

from support import pytorch
from support.harness import BUILDS, ROOT, require

# All that the pack may count on, besides the C library.
TOOLS = ["sh", "tail", "tar", "mktemp", "rm"]


def copy_into(root, path):
    (root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, root / path.lstrip("/"))


def test_the_pack_runs_with_no_rust_no_mpi_and_no_network(run_once):
    require(any(mpi.name == "mpich" for mpi in BUILDS) and shutil.which("patchelf"), "MPICH")
    require(run_once.spawn(["unshare", "-mn", "true"]).process.wait() == 0, "the right to mount")
    root = run_once.folder / "root"
    for name in ["proc", "sys", "dev", "tmp", "bin", "driver"]:
        (root / name).mkdir(parents=True)
    run_once.spawn([ROOT / "scripts" / "gpu-check.sh", "pack", root / "pack"]).finish(timeout=900)
    assert (root / "pack").stat().st_size < 50e6

    shutil.copy(BUILDS[0].folder / "libcuda_stand_in.so", root / "driver" / "libcuda.so.1")
    for tool in TOOLS:
        shutil.copy(shutil.which(tool), root / "bin")
    listing = subprocess.check_output(["ldd", *map(shutil.which, TOOLS)], text=True)
    libraries = {word for word in listing.split() if word[0] == "/" and ".so" in word}
    folder = next(Path(path).parent for path in libraries if "libc.so" in path)
    names = ["m.so.6", "dl.so.2", "rt.so.1", "pthread.so.0", "resolv.so.2"]
    libraries |= {f"{folder}/lib{name}" for name in names}
    for path in libraries:
        copy_into(root, path)

    enter = "ip link set lo up; for d in proc sys dev; do mount --rbind /$d root/$d; done; "
    enter += 'exec env -i "HETRUN_TEST_JOB=$HETRUN_TEST_JOB" PATH=/bin LD_LIBRARY_PATH=/driver '
    enter += 'STAND_IN_GPUS=2 "$(command -v chroot)" root sh /pack'
    text = run_once.spawn(["unshare", "-mn", "sh", "-ec", enter]).finish(timeout=600).stdout
    assert text.endswith("all passed on the stand-in, which is not a GPU\n"), text
    for done in ["cuda:1", "kirchhoff", "kmeans", "one restart", "the plain CUDA kernel", "hidden"]:
        assert done in text
    assert "periodic-pair-count" in text and "needs a python3 with pykeops" in text
    assert "needs a python3 with torch" in text and "offload's cost" in text
    assert not list((root / "tmp").iterdir())


def test_the_races_agree_with_pytorch_on_the_cpu(run_once, with_cublas):
    has_torch = subprocess.run(["/usr/bin/python3", "-c", "import torch"]).returncode == 0
    require(has_torch, "Debian's PyTorch")
    env = {**with_cublas, "PATH": f"/usr/bin:{os.environ['PATH']}"}
    text = run_once("kmeans", "gpt2", program="hetrun-gpu-check", env=env).stdout
    # Two tables, and scoring and training in two precisions.
    assert text.count("times its speed") == 6 and "skipped" not in text, text


def test_the_part_for_pytorchs_offload_runs_on_the_cpu(run_once, stand_in):
    env = pytorch.environment(run_once.mpi)
    libraries = [stand_in["LD_LIBRARY_PATH"], *filter(None, [env.get("LD_LIBRARY_PATH")])]
    env |= stand_in | {"LD_LIBRARY_PATH": ":".join(libraries)}
    env["PATH"] = f"{Path(pytorch.interpreter()).parent}:{os.environ['PATH']}"
    text = run_once("torch", program="hetrun-gpu-check", env=env).stdout
    assert text.count("differ by") == 2 and text.count("without offload:") == 2, text
