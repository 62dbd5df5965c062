"""`posttrain serve` on a real vLLM. `make test-vllm` runs these."""

import pytest

from support.project import Project
from support.serving import serving, train_assistant
from support.serving_cases import *  # noqa: F403  These tests also run on transformers.

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def client(tmp_path_factory, base, warm_worker):
    workdir = train_assistant(Project(tmp_path_factory.mktemp("served"), base, None), warm_worker)
    with serving("small", "--workdir", workdir, "--engine", "vllm") as client:
        yield client
