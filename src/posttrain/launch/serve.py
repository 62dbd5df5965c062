"""These functions start a model's server on this machine, or in a Slurm job that lasts as long as the command."""

import math
import re
import secrets
import signal
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn
from uuid import uuid4

from posttrain.launch import slurm, submit
from posttrain.launch.lookup import model_reads
from posttrain.launch.progress import console
from posttrain.launch.runtime import open_runtime
from posttrain.plan.resources import Placement, check_limits
from posttrain.recipe.common import seconds
from posttrain.recipe.site import Site
from posttrain.store.jobs import JobFolder
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import write_json, write_secret, write_text
from posttrain.utils.servers import LOOPBACK, option_words


@dataclass(frozen=True)
class ServerOptions:
    name: str
    host: str
    port: int
    key_file: Path
    engine: str | None
    thinking: bool
    max_length: int | None
    devices: int


def ensure_key(path: Path) -> None:
    """Write a new key unless the file holds one. It stays out of command lines and of what Slurm stores."""
    if not path.exists():
        write_secret(path, secrets.token_urlsafe(32))
    if not re.fullmatch(rb"(\xef\xbb\xbf)?\s*[!-~]{8,}\s*", path.read_bytes()):
        raise InputError(f"{path} should hold one key, of at least 8 ASCII characters without spaces.")


def _engine(site: Site, options: ServerOptions) -> str:
    engine = options.engine or open_runtime(site).default_eval_engine
    if engine not in ("vllm", "transformers"):
        raise InputError(f"--engine is vllm or transformers, and not '{engine}'.")
    if options.devices > 1 and engine != "vllm":
        raise InputError("Only vLLM divides a model between --devices. Build the eval image, or give --engine vllm.")
    return engine


def serve_here(folder: Path, site: Site, options: ServerOptions) -> NoReturn:
    engine, runtime = _engine(site, options), open_runtime(site, names=("train", "eval", "vllm"))
    request = asdict(options) | {"folder": str(folder), "key_file": str(options.key_file), "engine": engine}
    if engine != "vllm":
        del request["devices"]
    image = next((name for name in ("eval", "vllm") if engine == "vllm" and name in runtime.images), "train")
    runtime.exec_command("serve-model", request, [*model_reads(folder), str(options.key_file)], image=image)


def _job_script(job: JobFolder, folder: Path, site: Site, options: ServerOptions, time: str) -> str:
    """Return a script that runs this command again, on the node. Its site is written into the job's folder."""
    assert site.cluster is not None
    cluster, node, name = site.cluster, site.cluster.node, job.folder.name
    if options.devices > max(1, node.gpus):
        raise InputError(f"--devices is {options.devices}, and a node has {node.gpus} GPUs.")
    gpus = min(options.devices, node.gpus)
    job_class, share = cluster.whole if gpus == node.gpus else cluster.part, gpus / node.gpus if gpus else 1
    check_limits("The server", Placement(job_class, 1, gpus, time), cluster)
    caches, site_file = {each: f"/tmp/{name}/{each}" for each in cluster.node_caches}, job.folder / "site.json"
    given = {"engine": _engine(site, options), "site": site_file, "workdir": site.workdir, "here": True}
    write_json(site_file, site.dump(exclude_none=True) | {"env": caches | site.env})
    return submit.render(
        "serve.sbatch.j2",
        job,
        name=name,
        site=site,
        command=[sys.executable, "-P", "-m", "posttrain", "serve", str(folder), *option_words(asdict(options) | given)],
        caches=caches,
        partition=job_class.partition,
        minutes=math.ceil(seconds(time) / 60),
        nodes=1,
        gpus=gpus,
        cpus=max(1, int(node.cpus * share)),
        memory=max(1, int(node.memory * share)),
    )


def serve_in_job(folder: Path, site: Site, options: ServerOptions, time: str) -> NoReturn:
    """Submit the server and show its output. The job ends with this command, so that no GPU is forgotten."""
    job = JobFolder(Path(site.workdir, "serve", name := f"posttrain-serve-{uuid4().hex[:8]}"))
    write_text(job.script, _job_script(job, folder, site, options, time))
    slurm.check_script(job.script, "the server's job")
    job.log.write_text("")
    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup it is to stay ignored.
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    id = slurm.submit(job.script, [], open_runtime(site).withheld_variables())
    try:
        console.print(f"Submitted the server as job {id}, for {time}. Its address follows once it has started.")
        if options.host == LOOPBACK:
            console.print(
                f"Only its own node can reach it, as in `srun --overlap --jobid={id} --pty bash`. "
                "With --host 0.0.0.0, all nodes can."
            )
        submit.follow(job, name, sys.stdout)
    finally:
        with suppress(slurm.SlurmUnavailableError):
            slurm.cancel([id])
    raise StepError(f"The server's job has ended, at its time limit or by a failure. Its log is {job.log}.")
