"""These run inside `ci/with-cluster.sh`, with the CPU images built."""

import json
import os
import subprocess

import pytest

from support.commands import wait_for
from support.files import ROOT
from support.images import kept_mounted


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that the processes end at about the same time."""
    longest = ("test_release", "test_sandboxes", "test_verl")
    items.sort(key=lambda item: (not item.get_closest_marker("drill"), item.path.stem not in longest))


@pytest.fixture(scope="session", autouse=True)
def mounted_images():
    with kept_mounted(ROOT / "images", "*.sif"):
        yield


@pytest.fixture
def site(tmp_path):
    """Return LUMI's own site file, changed only where this machine has no Lustre, network or GPU."""
    changes = {
        "extends": "lumi",
        "account": "project_1",
        "workdir": "work",
        "image_dir": str(ROOT / "images"),
        "images": {"train": "cpu", "vllm": "cpu", "eval": "cpu"},
        "registry": os.environ["TEST_REGISTRY"] + "/test",
        "binds": [],
        "env": {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"},
        "slurm": {"build_setup": []},
    }
    (tmp_path / "test.yaml").write_text(json.dumps(changes))
    yield tmp_path / "test.yaml"
    # The next test of this process gets the same cluster, even if this one failed.
    subprocess.run(["scancel", "--me"], check=True)
    for node in ("n1", "n2"):
        # Slurm refuses this for a node that is up.
        subprocess.run(["scontrol", "update", f"nodename={node}", "state=resume"], capture_output=True)


class Cluster:
    """The small recipe on Slurm."""

    def __init__(self, project, site):
        self.project, self.site = project, site

    def run(self, *sets, options=(), expect=0):
        return self.project.run(*sets, options=["--site", self.site, *options], expect=expect)

    def submitted(self):
        """Return the folders of every run's jobs."""
        return set(self.project.folder.glob("work/runs/*/jobs/*"))

    def run_without_submitting(self, *sets, **options):
        before = self.submitted()
        self.run(*sets, **options)
        assert before and self.submitted() == before

    def step(self, name):
        return next(step for step in self.project.status()["steps"] if step["name"] == name)

    def work(self, name):
        step = self.step(name)
        return self.project.folder / f"work/work/{step['kind']}-{step['key'][:20]}"

    def until(self, name, state):
        return wait_for(lambda: (step := self.step(name))["state"] == state and step, 600, 1)

    def __call__(self, *command):
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture
def cluster(warm, site):
    # Endless training would otherwise take a core for as long as a test waits.
    (warm.folder / "slow.py").write_text("import time\ndef callback(metrics): time.sleep(0.3)")
    yield Cluster(warm, site)
    warm("cancel", "small")
