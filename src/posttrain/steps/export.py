"""These steps export the finished model and write its model card."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from posttrain.chat.render import Renderer
from posttrain.data.licences import README
from posttrain.evaluate.gate import EVAL
from posttrain.model.save import tensor_specs
from posttrain.recipe.common import as_list
from posttrain.recipe.schema import BASE
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.report.card import render_card
from posttrain.report.card_data import CardData, CardSource, CardStage
from posttrain.sizing.dims import read_config
from posttrain.store.results import Manifest
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import hash_file, link_or_copy, read_json, write_text
from posttrain.worker.context import Context, Result

FLOATS = ("F64", "F32", "F16", "BF16")
# These parts of a tensor's name show it to be outside the text model.
UNTESTED = {"vision": {"visual", "vision_tower", "vision_model"}, "multi-token prediction (MTP)": {"mtp"}}


def export_model(context: Context) -> Result:
    """Copy the last stage's model, check it against the base, and record the verdicts of its gates."""
    folder = context.out / "model"
    # It is copied, so that editing the export cannot change the stage's result.
    kind = _take_model(context, shutil.copyfile)
    check_layout(folder, context.inputs["base"] / "model")
    if fault := chat_fault(folder):
        # Training saves a template and stop tokens. A merge has only what its checkpoints had.
        if kind in STAGE_KINDS:
            raise StepError(f"The trained model could not be served as a chat model: {fault}. Use --rerun.")
        context.warn(f"The export is no chat model: {fault}. An SFT stage would make it one.")
    gates = [context.manifest(name) for name in context.inputs if name.startswith("gate/")]
    verdicts = {
        gate.result["stage"]: {"verdict": gate.result["verdict"], "override": context.run.override_of(gate)}
        for gate in gates
    }
    return {"gates": verdicts}


def _take_model(context: Context, copy: Callable[[Path, Path], object]) -> str:
    """Put the input's model into the output, verify its hashes, and return the kind of step that made it."""
    made = context.manifest("model")
    (context.out / "model").mkdir()
    files = {name: file for name, file in made.files.items() if Path(name).parent == Path("model")}
    for done, (name, file) in enumerate(files.items()):
        context.progress(done, len(files), name)
        copy(context.inputs["model"] / name, context.out / name)
        if hash_file(context.out / name) != file.sha256:
            raise StepError(f"{context.inputs['model'] / name} changed after it was made and evaluated. Use --rerun.")
    return made.kind


def check_layout(folder: Path, base: Path) -> None:
    """Require the base's architecture and tensors, since a server silently skips a tensor of another name."""
    ours, theirs = (
        {name: ("float" if kind in FLOATS else kind, shape) for name, (kind, shape) in tensor_specs(each).items()}
        for each in (folder, base)
    )
    if wrong := sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)):
        raise StepError(f"{len(wrong)} tensors are missing, extra or of another shape than the base's: {wrong[:5]}")
    for key in ("model_type", "architectures"):
        if (own := read_config(folder).get(key)) != (wanted := read_config(base).get(key)) and wanted:
            raise StepError(f"The model's config.json has {key} {own}, and the base's has {wanted}.")


def chat_fault(folder: Path) -> str | None:
    """Say why a server could not hold a conversation with this model folder, or return None if it could."""
    try:
        renderer = Renderer(folder)
    except InputError:
        return "its tokenizer and chat template cannot render a conversation"
    if not renderer.tokenizer.chat_template:
        return "it has no chat template"
    # transformers reads only one of these files.
    path, config = folder / "generation_config.json", read_config(folder)
    places = [read_json(path)] if path.exists() else [config, config.get("text_config", {})]
    if not any(renderer.stop_ids[0] in as_list(place.get("eos_token_id")) for place in places):
        return f"{renderer.turn_end}, which ends a turn, is not among its stop tokens"
    return None


def write_card(context: Context) -> Result:
    """Add the model card. It is a step of its own, so that new wording never repeats the release evaluation."""
    card = _card_data(context)
    _take_model(context, link_or_copy)
    write_text(context.out / "model" / README, render_card(card))
    for warning in card.licence_warnings():
        context.warn(warning)
    return {"disclosed": card.warnings()}


def _scores(context: Context, name: str) -> dict[str, Any]:
    return dict(read_json(context.inputs[name] / EVAL)["scores"])


def _card_data(context: Context) -> CardData:
    settings, lock = context.settings, context.run.read_lock()
    stages = [_stage(context, planned) for planned in settings["stages"]]
    last, parts = f"eval/{stages[-1].name}", {part for name in tensor_specs(context.model) for part in name.split(".")}
    released = {"export": "This model"} | {name: f"{name} ({model})" for name, model in settings["references"].items()}
    released = {f"release/{name}": label for name, label in released.items() if f"release/{name}" in context.inputs}
    scored = {"the base's scores": f"eval/{BASE}", "scores": last}
    scored |= {"release scores": "release/export"} if released else {}
    environments = {stage.name: stage.manifest.environment for stage in stages}
    environments |= {label: context.manifest(name).environment for label, name in scored.items()}
    return CardData(
        name=settings["run"],
        seed=settings["seed"],
        license=settings["license"],
        base=_source(settings["base"], context.manifest("base")),
        stages=stages,
        before=_scores(context, f"eval/{BASE}"),
        after=_scores(context, last),
        engine=context.manifest(last).settings["engine"],
        base_tried_both=len(context.manifest(f"eval/{BASE}").settings["prompts"]) > 1,
        release={label: _scores(context, name) for name, label in released.items()},
        environments=environments,
        untested_parts=[label for label, names in UNTESTED.items() if names & parts],
        chat_fault=chat_fault(context.model),
        vllm_flags=_vllm_flags(read_config(context.model)),
        quantized=settings["quantized"],
        initial_adapter=settings["adapter"],
        prefixes=settings["prefixes"],
        teachers=[_source(each, context.manifest(name)) for name, each in settings.get("teachers", {}).items()],
        generated={name: _sources(context, name, own) for name, own in settings.get("generated", {}).items()},
        smoke=lock.smoke,
        dev=lock.dev,
    )


def _source(planned: dict[str, Any], fetch: Manifest, **more: Any) -> CardSource:
    """Describe a fetched model or data set. A fetch that an earlier version stored has no licences."""
    fetched = {"licenses": planned["licenses"] or fetch.result.get("licenses", [])}
    return CardSource(**planned | fetched | more, revision=fetch.settings.get("revision"))


def _sources(context: Context, stage: str, planned: list[dict[str, Any]]) -> list[CardSource]:
    counts = context.manifest(f"data/{stage}").result["sources"] if planned else []
    return [
        _source(source, context.manifest(f"source/{stage}/{i}"), rows=counts[i]["examples"])
        for i, source in enumerate(planned)
    ]


def _stage(context: Context, planned: dict[str, Any]) -> CardStage:
    name = planned["name"]
    # Another run may have made the export, and its overrides are not this one's.
    context.run.pass_gate(context.inputs[f"gate/{name}"].name)
    gate, manifest = context.manifest(f"gate/{name}"), context.manifest(f"stage/{name}")
    override = context.run.override_of(gate)
    return CardStage(
        name=name,
        kind=planned["kind"],
        settings=planned["trials"][_kept_trial(manifest)],
        data=_sources(context, name, planned["data"]),
        manifest=manifest,
        gate=gate.result,
        override_reason=override["reason"] if override else None,
        external_models=planned["outside"],
    )


def _kept_trial(manifest: Manifest) -> int:
    """Find the best trial by its position, since a stored sweep may have run under another name."""
    sweep = manifest.result.get("sweep")
    return [trial["name"] for trial in sweep["trials"]].index(sweep["best"]) if sweep else 0


def _vllm_flags(config: dict[str, Any]) -> list[str]:
    """List the vLLM flags that match our evaluation: no images, and a recurrent state as exact as training's."""
    hybrid = "linear_attention" in (config.get("text_config", config).get("layer_types") or [])
    return [*["--language-model-only"] * ("vision_config" in config), *["--mamba-ssm-cache-dtype float32"] * hybrid]
