"""Fixtures of every tier. Those that need torch import it themselves, so that tests of the host side do not."""

import gc
import os
import signal

# Two test processes share two cores, and the libraries read this as they load.
os.environ["OMP_NUM_THREADS"] = "1"
# Without cached bytecode, each of the many processes that tests start would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

from contextlib import closing

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from posttrain.data import toy
from posttrain.launch.local import LocalExecutor, Worker
from posttrain.launch.runtime import Runtime
from posttrain.recipe.site import Site
from support.project import SFT_ONLY, Project

# A shell's background job ignores Ctrl-C, and so would all that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules are loaded, and has no setting against it. The
# examples would then depend on the order of the tests, and on edits to unrelated code.
providers._get_local_constants = lambda: providers._local_constants


def pytest_collection_finish():
    """Hide the imported libraries from the garbage collector, which would take most of a second for each pass."""
    gc.freeze()


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Return a random model in the layout of Qwen3.5-Base."""
    from posttrain.model.tiny import write_random_base

    folder = tmp_path_factory.mktemp("base")
    write_random_base(folder, toy.vocabulary(), seed=0)
    return folder


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """Return another random model with the base's tokenizer, which is wider and holds firmer opinions."""
    from posttrain.model.tiny import write_random_base

    folder = tmp_path_factory.mktemp("teacher")
    write_random_base(folder, toy.vocabulary(), seed=1, hidden_size=192, initializer_range=0.05)
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Return a random text model with an untied head, no template and no chat tokens."""
    from support.llama import write_llama

    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def renderer(base):
    from posttrain.chat.render import Renderer

    return Renderer(base)


@pytest.fixture
def even_length_reward(monkeypatch):
    """Return a reward that a random model sometimes earns."""
    from posttrain.rewards.kinds.math import Implementation as MathReward

    monkeypatch.setattr(MathReward, "score", lambda self, reply, row: len(reply.answer) % 2)


@pytest.fixture(scope="session")
def warm_worker(tmp_path_factory):
    kinds = ["fetch_data", "tiny_base", "prepare", "prepare_eval", "reference", "sft", "eval", "gate", "merge"]
    command = Runtime(Site(name="test")).command(["serve", *kinds, "export", "doctor"], None)
    with closing(Worker(command, tmp_path_factory.mktemp("worker") / "log")) as worker:
        yield worker


@pytest.fixture
def project(tmp_path, base, monkeypatch, capsys):
    """Return a folder with data and a small recipe, for the real command line."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "odd.py").write_text("def reward(completion): return len(completion) % 2")
    for name in ("POSTTRAIN_SITE", "POSTTRAIN_WORKDIR", "POSTTRAIN_ACCOUNT", "POSTTRAIN_REGISTRY", "SBATCH_ACCOUNT"):
        monkeypatch.delenv(name, raising=False)
    return Project(tmp_path, base, capsys)


@pytest.fixture
def warm(project, warm_worker, monkeypatch):
    """Return a project that shares one real worker among all tests, which saves ten seconds of imports a run."""
    monkeypatch.setattr(LocalExecutor, "_worker", lambda self, step: warm_worker)
    return project


@pytest.fixture(scope="session")
def finished_sft(tmp_path_factory, base, warm_worker):
    """Return the work folder of one finished SFT run. Tests change only their copies of it."""
    return Project(tmp_path_factory.mktemp("finished"), base, None).run_on(warm_worker, *SFT_ONLY)


@pytest.fixture
def trained(warm, finished_sft):
    """Return a project that is as `warm.run(*SFT_ONLY)` would leave it."""
    warm.copy_work(finished_sft)
    return warm
