"""This step gives the base another chat template. Its weights are linked, so they take no more space."""

from transformers import AutoTokenizer

from posttrain.chat.render import Renderer
from posttrain.chat.tokenizer import fitted_qwen_template
from posttrain.utils.errors import InputError
from posttrain.utils.files import link_or_copy, write_text
from posttrain.worker.context import Context, Result


def replace_template(context: Context) -> Result:
    (folder := context.out / "model").mkdir()
    for path in context.model.iterdir():
        if not path.name.startswith("chat_template."):
            link_or_copy(path, folder / path.name)
    if (template := context.settings["template"]) is None:
        template = fitted_qwen_template(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    elif not template.strip():
        raise InputError("chat_template: the file is empty.")
    write_text(folder / "chat_template.jinja", template)
    (renderer := Renderer(folder)).save(folder)
    return {"tools": renderer.shows_tools, "thinking": renderer.can_think}
