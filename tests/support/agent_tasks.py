"""Small tasks of our own in the layouts of Harbor, SWE-Gym and R2E-Gym, and the images that they run in."""

import gzip
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from importlib.util import find_spec
from pathlib import Path

import httpx

HARBOR = {
    "environment/input": "4821\n",
    "solution/solve.sh": "#!/bin/bash\ncp input output\n",
    "tests/test.sh": '#!/bin/bash\n[ "$(cat output)" = 4821 ]\necho $((1 - $?)) >/logs/verifier/reward.txt\n',
}
BROKEN, FIXED = "def add(a, b):\n    return a - b\n", "def add(a, b):\n    return a + b\n"
OLD_TEST = "from calc import add\ndef test_zero(): assert add(1, 0) == 1\n"
NEW_TEST = "def test_sum(): assert add(1, 2) == 3\n"
SWE_ROW = {
    "instance_id": "Demo__calc-1",
    "repo": "Demo/calc",
    "problem_statement": "add() subtracts.",
    "patch": "--- a/calc.py\n+++ b/calc.py\n@@ -1,2 +1,2 @@\n def add(a, b):\n-    return a - b\n+    return a + b\n",
    "test_patch": "diff --git a/tests/test_calc.py b/tests/test_calc.py\n--- a/tests/test_calc.py\n"
    "+++ b/tests/test_calc.py\n@@ -1,2 +1,3 @@\n" + re.sub("(?m)^(?=.)", " ", OLD_TEST) + f"+{NEW_TEST}",
    "FAIL_TO_PASS": ["tests/test_calc.py::test_sum"],
    "PASS_TO_PASS": ["tests/test_calc.py::test_zero"],
}
R2E_ROW = {
    "docker_image": "demo/calc_final:abc",
    "prompt": f"Write an issue for this fix: {FIXED}",
    "problem_statement": "[ISSUE]\nadd() subtracts.\n[/ISSUE]",
    "parsed_commit_content": json.dumps(
        {"file_diffs": [{"header": {"file": {"path": "calc.py"}}, "new_file_content": FIXED}]}
    ),
    "expected_output_json": json.dumps({"test_zero": "PASSED", "test_sum": "PASSED"}),
}
REPOSITORY = {
    "testbed/calc.py": BROKEN,
    "testbed/conftest.py": "",
    "testbed/tests/test_calc.py": OLD_TEST,
    "testbed/.git/fix": FIXED,
    "testbed/run_tests.sh": "python -m pytest -rA r2e_tests\n",
    "r2e_tests/test_1.py": OLD_TEST + NEW_TEST,
    "opt/miniconda3/bin/activate": "",
    "usr/bin/pytest": '#!/bin/sh\nexec python -m pytest "$@"\n',
}
PROGRAMS = "sh bash base64 cat chmod cp dirname env find head id ln ls mkdir mv realpath rm sleep touch xargs yes"
PROGRAMS += " setsid tail nproc taskset"


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)
    return folder


def write_harbor_task(folder, config="", instruction="Copy input to output.", base="base", lines="", more=None):
    dockerfile = f"FROM {base}\nWORKDIR /app\nCOPY input .\n{lines}"
    own = {"task.toml": config, "instruction.md": instruction, "environment/Dockerfile": dockerfile}
    return write_files(folder, HARBOR | own | (more or {}))


def _copy_programs(root, paths):
    """Copy programs of this machine with their libraries, since no registry can be reached."""
    linked = subprocess.run(["ldd", *paths], capture_output=True, text=True).stdout
    for path in {*paths, *re.findall(r"(/\S+) \(0x", linked)}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])


def write_shell_root(root):
    (root / "usr/bin").mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    _copy_programs(root, [f"/usr/bin/{name}" for name in PROGRAMS.split()])
    return write_files(root, {"etc/passwd": "", "etc/group": "", "etc/hosts": ""})


def write_repository_root(root):
    """Add this Python with pytest, git, and a repository as both formats' images hold one."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    _copy_programs(write_shell_root(root), [str(python), "/usr/bin/git", *map(str, library.glob("lib-dynload/*.so"))])
    unneeded = shutil.ignore_patterns(
        "test", "*-packages", "*.opt-?.pyc", "config-*", "idlelib", "ensurepip", "lib2to3"
    )
    shutil.copytree(library, inside := root / str(library)[1:], ignore=unneeded, dirs_exist_ok=True)
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        shutil.copytree(package := Path(find_spec(name).origin).parent, inside / name)
        for metadata in package.parent.glob(f"{name}-*.dist-info"):
            shutil.copytree(metadata, inside / metadata.name)
    shutil.copy(find_spec("py").origin, inside)
    (root / "usr/bin/python").symlink_to(python)
    (root / "root").mkdir(exist_ok=True)
    (root / "root").chmod(0o700)
    return write_files(root, REPOSITORY)


def push_image(root, reference, workdir=""):
    """Put a root folder in a registry as a Docker image, and return its digest."""
    host, _, rest = reference.partition("/")
    name, _, tag = rest.partition(":")
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        archive.add(root, ".")

    def digest(content):
        return f"sha256:{hashlib.sha256(content).hexdigest()}"

    with httpx.Client(base_url=f"http://{host}/v2/{name}", trust_env=False, timeout=120) as client:

        def upload(kind, content):
            place = client.post("blobs/uploads/").headers["location"]
            client.put(f"{place}&digest={digest(content)}", content=content).raise_for_status()
            return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(content), "size": len(content)}

        config = {"architecture": "amd64", "os": "linux", "config": {"WorkingDir": workdir, "Env": ["FROM_IMAGE=1"]}}
        config["rootfs"] = {"type": "layers", "diff_ids": [digest(layer.getvalue())]}
        manifest = {"schemaVersion": 2, "mediaType": (kind := "application/vnd.oci.image.manifest.v1+json")}
        manifest["config"] = upload("config.v1+json", json.dumps(config).encode())
        manifest["layers"] = [upload("layer.v1.tar+gzip", gzip.compress(layer.getvalue(), 0))]
        client.put(
            f"manifests/{tag}", content=(text := json.dumps(manifest)), headers={"Content-Type": kind}
        ).raise_for_status()
    return digest(text.encode())
