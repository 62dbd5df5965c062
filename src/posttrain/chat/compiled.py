"""A chat template as transformers compiles it, with a quicker sandbox.

Jinja's sandbox decides anew at every attribute whether it is safe, which is half the time of a rendering. The
verdict depends only on the type and the name, so here it is reached once.
"""

from collections.abc import Callable
from typing import Any

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

from posttrain.errors import InputError

_OF_DICT = frozenset(dir(dict))


class _Sandbox(ImmutableSandboxedEnvironment):
    verdicts: dict[tuple[type, str], bool]

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _OF_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (verdict := self.verdicts.get((type(obj), attr))) is None:
            verdict = self.verdicts[type(obj), attr] = super().is_safe_attribute(obj, attr, value)
        return verdict


def compiled(template: str, special_tokens: dict[str, Any]) -> Callable[..., str]:
    try:
        theirs = _compile_jinja_template(template).environment
    except TemplateSyntaxError as error:
        raise InputError(f"The model's chat template is not valid Jinja, at its line {error.lineno}: {error}") from None
    extensions = [type(extension) for extension in theirs.extensions.values()]
    ours = _Sandbox(trim_blocks=theirs.trim_blocks, lstrip_blocks=theirs.lstrip_blocks, extensions=extensions)
    ours.filters, ours.verdicts = theirs.filters, {}
    ready = ours.from_string(template)
    ready.globals = {**theirs.globals, **special_tokens}  # A plain dict, which is copied faster than Jinja's chain.
    return ready.render
