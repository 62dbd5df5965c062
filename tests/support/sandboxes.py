"""A real sandbox server, whose sandboxes this process can use."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from posttrain.data.values import as_columns
from posttrain.launch.runtime import Runtime
from posttrain.recipe.site import Site
from posttrain.recipe.tools import SandboxTool
from posttrain.steps.sandboxes import provide_image
from posttrain.store.sandboxes import SERVER_VARIABLE, TASK_IMAGES
from posttrain.tools.sandbox.formats import read_task
from posttrain.tools.toolbox import Toolbox
from posttrain.utils.files import write_json


@contextmanager
def sandbox_server(images, **sandboxes):
    """Yield the server's process and its socket. The command that it runs ends when its input closes."""
    site = Site(name="test", image_dir=str(images), sandboxes=sandboxes)
    command = [*Runtime(site).sandbox_server(), "bash", "-c", f"echo ${SERVER_VARIABLE}; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server, Path(server.stdout.readline().strip())


def sandbox_toolbox(folder, rows, **settings):
    """Fetch the rows' images as the step does, and return a toolbox that offers them."""
    tool = SandboxTool(kind="sandbox", **settings)
    tasks = {task.image_key: task for task in (read_task(as_columns(row)) for row in rows)}
    images = {key: provide_image(task, task.image_under(tool))[0].model_dump() for key, task in tasks.items()}
    write_json(folder / TASK_IMAGES, images)
    return Toolbox([tool], {0: folder})
