"""Episodes in which a script stands for the model."""

from pydantic import TypeAdapter

from posttrain.data.normalise import normalise
from posttrain.data.values import as_columns
from posttrain.inference.rollout import Rollout, Sampling, Seeds
from posttrain.recipe.tools import FunctionTool, ToolList
from posttrain.tools.episodes import EpisodeRunner, Question
from posttrain.tools.toolbox import Toolbox


def toolbox_of(*written):
    tools = TypeAdapter(ToolList).validate_python(list(written))
    return Toolbox(tools, {place: tool.path for place, tool in enumerate(tools) if isinstance(tool, FunctionTool)})


def offered(toolbox, **columns):
    columns = as_columns({"prompt": "Add 2+3"} | columns)
    return toolbox.offer(normalise(columns, "prompts"), columns)


def call(name, **arguments):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"


def scripted(renderer, scripts, logps=lambda prompt, ids: [-1.0] * len(ids)):
    """Say each episode's turns in order. A text gets the stop token, and ids or a rollout stay as they are."""
    left = [list(script) for script in scripts]

    def say(prompt, turn):
        ids = renderer.encoder.encode(turn + renderer.turn_end) if isinstance(turn, str) else turn
        return turn if isinstance(turn, Rollout) else Rollout(ids, logps(prompt, ids))

    def sample(prompts, sampling):
        own = [left[place % 2**32] for place in sampling.seeds.places] if sampling.seeds else filter(None, left)
        return [say(prompt, script.pop(0)) for prompt, script in zip(prompts, own, strict=True)]

    return sample


def play_rows(renderer, toolbox, rows, scripts, max_turns=9, max_length=None, thinking=False):
    """Play one script on each row, which has been offered its tools. The seeds' places tell the episodes apart."""
    questions = [Question(renderer.prompt(row["prompt"], row.get("tools"), thinking), row) for row in rows]
    sampling = Sampling(renderer.stop_ids, 10, 1, seeds=Seeds(0, tuple(range(len(rows))), (len(rows),)))
    runner = EpisodeRunner(toolbox, renderer, max_turns, max_length, thinking)
    return runner.run(questions, sampling, scripted(renderer, scripts))


def results(renderer, episode):
    parts = renderer.encoder.decode(episode.sequence.ids).split("<tool_response>\n")[1:]
    return [part.partition("\n</tool_response>")[0] for part in parts]
