"""Export a model as GGUF with the user's llama.cpp, and keep it only if llama.cpp computes what the model does."""

import json
import math
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from posttrain.data.licences import README
from posttrain.launch.progress import console
from posttrain.launch.publish import ExportedModel
from posttrain.launch.runtime import open_runtime
from posttrain.recipe.site import Site
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import expand_home
from posttrain.utils.processes import cores, die_with_parent, kill_group
from posttrain.utils.servers import LOOPBACK, became_healthy, free_port

CONVERTER, SERVER, VARIABLE = "convert_hf_to_gguf.py", "llama-server", "LLAMA_CPP"
MAX_DIFFERENCE = 0.05
"""The log-probs of one prompt's continuation may differ by this much on average. Rounding to 16 bits gives less."""
STARTING_SECONDS, ASKED_TOKENS = 1800, 100
Post = Callable[[str, dict[str, Any]], Any]


def find_programs(named: str | Path | None) -> tuple[Path, Path]:
    """Find the converter in a checkout, which also has the library that it needs, and the server there or on PATH."""
    if not (named := named or os.environ.get(VARIABLE)):
        raise InputError(f"GGUF needs llama.cpp's converter. Name a checkout of it with --llama-cpp or {VARIABLE}.")
    folder = expand_home(named).resolve()
    if lacking := [name for name in (CONVERTER, "gguf-py") if not (folder / name).exists()]:
        raise InputError(f"{folder} is no checkout of llama.cpp: it lacks {lacking[0]}.")
    places = [str(folder / "build/bin"), str(folder / "bin"), os.environ.get("PATH", "")]
    if not (server := shutil.which(SERVER, path=os.pathsep.join(places))):
        raise InputError(f"{SERVER} checks the result. Build it in {folder}, or install conda-forge's llama.cpp.")
    return folder / CONVERTER, Path(server)


def export_gguf(exported: ExportedModel, name: str, out: Path, llama_cpp: str | Path | None, site: Site) -> None:
    converter, server = find_programs(llama_cpp)
    runtime = open_runtime(site, names=["train"])
    with exported.staged(out) as partial:
        for file in exported.hashes:
            exported.verify(file)
            if file == README or re.match("LICEN[CS]E|NOTICE", file, re.IGNORECASE):
                shutil.copyfile(exported.folder / file, partial / file)
        console.print(f"Converting with {converter}")
        path, reads = partial / f"{name}.gguf", [str(converter.parent), str(exported.folder)]
        request = json.dumps(
            {"converter": str(converter), "folder": str(exported.folder), "out": str(path), "name": name}
        )
        answer = runtime.writing_beside(path).query(["gguf"], runtime.images.get("train"), request, reads)
        difference = check(server, path, json.loads(answer.splitlines()[-1]))
    console.print(f"llama.cpp gives the model's tokens, and its log-probs within {difference:.3f}.")


def check(server: Path, path: Path, probes: list[dict[str, Any]]) -> float:
    """Return the largest of the prompts' differences. Raise StepError if it is too large, or the tokens differ."""
    with llama_server(server, path) as post:
        for probe in probes:
            if post("tokenize", {"content": probe["text"], "parse_special": True})["tokens"] != probe["ids"]:
                raise StepError(
                    f"llama.cpp tokenises {probe['text']!r:.200} otherwise than the model. Nothing is kept."
                )
        difference = max(fmean(_differences(post, probe)) for probe in probes)
    if not difference <= MAX_DIFFERENCE:
        raise StepError(
            f"llama.cpp's log-probs differ from the model's by {difference:.3f}, and rounding explains only "
            f"{MAX_DIFFERENCE}. Nothing is kept. Try a newer llama.cpp, with its converter and server of one version."
        )
    return difference


def _differences(post: Post, probe: dict[str, Any]) -> Iterator[float]:
    """Yield for each place the mean difference over the model's likeliest tokens, weighted by their probability."""
    for place, (ids, logps) in enumerate(zip(probe["likeliest"], probe["logps"], strict=True)):
        asked = {"prompt": probe["ids"] + probe["reply"][:place], "n_predict": 1, "n_probs": ASKED_TOKENS}
        (found,) = post("completion", asked | {"temperature": 0, "cache_prompt": True})["completion_probabilities"]
        theirs = {each["id"]: each["logprob"] for each in found["top_logprobs"]}
        gaps = [abs(theirs.get(id, min(theirs.values())) - logp) for id, logp in zip(ids, logps, strict=True)]
        yield fmean(gaps, [*map(math.exp, logps)])


@contextmanager
def llama_server(program: Path, path: Path) -> Iterator[Post]:
    """Run llama.cpp's server on loopback and the CPU. A random key keeps the machine's other users out."""
    import httpx

    url, key = f"http://{LOOPBACK}:{(port := free_port())}", secrets.token_hex(16)
    options = {"model": path, "host": LOOPBACK, "port": port, "ctx-size": 2048, "parallel": 1, "n-gpu-layers": 0}
    options |= {"threads": min(16, cores())}
    command = [str(program), *(word for name, value in options.items() for word in (f"--{name}", str(value)))]
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")} | {
        "LLAMA_API_KEY": key
    }
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(
            command, env=env, stdout=log, stderr=log, start_new_session=True, preexec_fn=die_with_parent
        )
        try:
            with httpx.Client(
                base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=600, trust_env=False
            ) as client:
                if not became_healthy(server, url, STARTING_SECONDS):
                    raise httpx.ConnectError("it did not start")
                yield lambda route, body: client.post(route, json=body).raise_for_status().json()
        except httpx.HTTPError as error:
            log.seek(0)
            said = "\n  ".join(log.read().splitlines()[-4:])
            raise StepError(
                f"{SERVER} cannot run the result ({error}), so nothing is kept. It said:\n  {said}"
            ) from None
        finally:
            kill_group(server)
