"""A step and the sandbox server on its node agree on these. The two can be of different versions."""

from pydantic import Field

from posttrain.store.spec import Record

SERVER_VARIABLE = "POSTTRAIN_SANDBOXES"
"""This variable holds the address of the server's socket."""
IMAGE_FOLDER = "tasks"
"""The tasks' images lie in this subfolder of the site's `image_dir`."""
BUILD_FOLDER = "/.task-build"
"""While a task's image is built, the files that it copies and its `script` lie here."""
TASK_IMAGES = "images.json"
"""A `fetch_images` step lists its images in this file."""


class Limits(Record):
    memory: int
    processes: int
    disk: int
    """This many bytes may be added to the sandbox's folder."""
    cores: int


class ContainerSpec(Record):
    image: str
    """This is the name of a file in the site's folder of task images."""
    workdir: str
    scratch: str
    """This subfolder of the sandbox holds the container's home and temporary files."""
    writable: dict[str, str] = Field(default_factory=dict)
    """This maps folders in the container to subfolders of the sandbox."""
    readable: dict[str, str] = Field(default_factory=dict)
    limits: Limits | None = None
    restarted: bool = False
    """The disk's limit counts from when the container before this one started."""
    online: bool = False
