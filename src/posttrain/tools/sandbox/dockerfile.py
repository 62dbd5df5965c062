"""Read the Dockerfile of a task. Most only copy files into their work folder, and then need no image of their own."""

import json
import posixpath
import re
import shlex
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from posttrain.data.harbor import Files
from posttrain.utils.errors import RowError

# These say how the image is started or described, which is up to the sandbox.
IGNORED = {"CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "USER", "VOLUME", "SHELL"}
_ARCHIVE = re.compile(r"://|\.(tar|tgz|tar\.\w+)$")
_HEREDOC = re.compile(r"<<-?(['\"]?)(\w+)\1")


@dataclass
class Dockerfile:
    context: Files
    base: str | None = None
    workdir: str | None = None
    exports: list[str] = field(default_factory=list)
    steps: list[str | Files] = field(default_factory=list)
    """These are shell lines, and files by their paths from the root folder."""
    runs: bool = False

    def files_in_workdir(self) -> Files | None:
        """Return what is copied, if nothing else changes the base."""
        inside = f"{self.workdir}/".lstrip("/")
        copied = {path: file for step in self.steps if not isinstance(step, str) for path, file in step.items()}
        if self.runs or not all(self.workdir and path.startswith(inside) for path in copied):
            return None
        return {path.removeprefix(inside): file for path, file in copied.items()}

    def apply(self, word: str, rest: str) -> None:
        if word == "FROM" and not self.base and "$" not in rest:
            self.base = _without_flags(rest).split()[0]
        elif word == "WORKDIR" and "$" not in rest:
            self.workdir = self._absolute(rest.strip("\"'"))
            self.steps.append(f"mkdir -p {shlex.quote(self.workdir)} && cd {shlex.quote(self.workdir)}")
        elif word in ("ENV", "ARG"):
            name, _, value = rest.partition(" ")
            self.steps.append(
                line := f'export {name}="{value.strip()}"' if value and "=" not in name else f"export {rest}"
            )
            self.exports += [line] if word == "ENV" else []
        elif word == "RUN":
            words = _listed(_without_flags(rest)) or ["bash", "-c", _without_flags(rest)]
            self.steps.append(shlex.join(words))
            self.runs = True
        elif word in ("COPY", "ADD") and not re.search(r"--from|<<|\$", rest):
            self.steps.append(self._copied(word, rest))
        elif word not in IGNORED:
            raise RowError(f"its Dockerfile needs Docker for `{word} {rest[:40]}`. Build it, and name a docker_image")

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir or "/", path))

    def _copied(self, word: str, rest: str) -> Files:
        *sources, target = _listed(_without_flags(rest)) or _without_flags(rest).split()
        top, found = self._absolute(target), Files()
        into_folder = target.endswith(("/", ".")) or len(sources) > 1 or top == self.workdir
        for source in sources:
            own = {place: file for name, file in self.context.items() if (place := _place(name, source, into_folder))}
            if not own or (word == "ADD" and _ARCHIVE.search(source)):
                raise RowError(f"its Dockerfile's `{word} {source[:40]}` is no file of its environment to copy")
            found |= {posixpath.normpath(f"{top}/{place}").lstrip("/"): file for place, file in own.items()}
        executable = re.search(r"--chmod=(0?[157]|\+x)", rest)
        return {path: (True, file[1]) if executable else file for path, file in found.items()}


def _place(name: str, source: str, into_folder: bool) -> str | None:
    """Return where a file of the context goes under the target. Of a folder, the contents are copied."""
    parts, wanted = name.split("/"), [part for part in source.split("/") if part not in ("", ".")]
    if len(parts) < len(wanted) or not all(map(fnmatchcase, parts, wanted)):
        return None
    return "/".join(parts[len(wanted) :]) or (parts[-1] if into_folder or "*" in source else ".")


def _without_flags(rest: str) -> str:
    return re.sub(r"^(--\S+\s+)+", "", rest)


def _listed(rest: str) -> list[str] | None:
    try:
        return list(map(str, json.loads(rest))) if rest.startswith("[") else None
    except ValueError:
        return None


def read_dockerfile(text: str, context: Files, only: tuple[str, ...] = ()) -> Dockerfile:
    """Read all instructions, or `only` some."""
    found, lines, joined = Dockerfile(context), iter(text.splitlines()), ""
    for line in lines:
        if line.lstrip().startswith("#") or not line.strip():
            continue
        if (joined := joined + line.rstrip()).endswith("\\"):
            joined = joined[:-1]
            continue
        (word, rest), joined = [*joined.split(maxsplit=1), ""][:2], ""
        if heredoc := _HEREDOC.search(rest):
            body = "\n".join(iter(lambda: next(lines, heredoc[2]), heredoc[2]))
            rest = body if rest == heredoc[0] else f"{rest}\n{body}\n{heredoc[2]}"
        if not only or word.upper() in only:
            found.apply(word.upper(), rest)
    return found
