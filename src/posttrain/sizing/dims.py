"""Describe a model without loading it: its folder's config and files, its dimensions, its parameters and its FLOPs."""

from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

from posttrain.utils.errors import InputError
from posttrain.utils.files import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Settings, tokenizers, templates and licences go with the weights. Other weight formats and code do not.
SIDE_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "LICENSE*")
# This lists the architectures in transformers, which the host cannot import. A test keeps the list up to date.
MODEL_TYPES = Path(__file__).with_name("model_types.txt")


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(read_json(path))
    except FileNotFoundError:
        raise InputError(f"{path.parent} is not a model folder: it has no {path.name}.") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def read_config(folder: Path) -> dict[str, Any]:
    return _read(folder / "config.json")


def context_length(folder: Path) -> int | None:
    config = read_config(folder)
    text = config.get("text_config", config)
    length = text.get("max_position_embeddings") or text.get("n_positions")
    return int(length) if length else None


def weight_files(folder: Path) -> list[Path]:
    names = set(_read(folder / INDEX)["weight_map"].values()) if (folder / INDEX).exists() else {SINGLE}
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{folder} lacks {name}. posttrain reads weights from safetensors files only.")
    return [folder / name for name in sorted(names)]


def is_model_file(name: str) -> bool:
    """Return whether a file of a Hub repository has to be downloaded."""
    return "/" not in name and any(fnmatch(name, pattern) for pattern in (*SIDE_FILES, "model*.safetensors"))


def side_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in SIDE_FILES for path in folder.glob(pattern) if path.is_file()})


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def remote_code_error(folder: Path) -> InputError:
    return InputError(
        f"{folder} needs code of its own to load (auto_map), and posttrain never runs a model's code. "
        "Choose a model whose architecture is in transformers."
    )


def _needs_remote_code(folder: Path) -> bool:
    """Return whether the model needs its own code. transformers ignores `auto_map` if it knows the architecture."""
    config, tokenizer = read_config(folder), folder / "tokenizer_config.json"
    if config.get("model_type") in MODEL_TYPES.read_text(encoding="utf-8").split():
        return False
    return bool(config.get("auto_map") or (tokenizer.is_file() and _read(tokenizer).get("auto_map")))


def model_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"The model folder {folder} does not exist.")
    if _needs_remote_code(folder):
        raise remote_code_error(folder)
    if not has_tokenizer(folder):
        # transformers would make up an empty tokenizer.
        raise InputError(f"{folder} has no tokenizer.json. Save the tokenizer beside the model.")
    return side_files(folder) + weight_files(folder)


@dataclass(frozen=True)
class LoadOptions:
    quantized: bool = False
    adapter: Path | None = None
    prefixes: tuple[Path, ...] = ()  # The files of embedding prefixes, in the order of their ids.


PLAIN_LOAD = LoadOptions()


RESIDUAL_IDS = 2**30
"""The ids of prefixes that are added to the residual stream lie this far below those of embeddings."""
RESIDUAL_LAYER = 1


def prefix_id(index: int, residual: bool = False) -> int:
    """Return the token id of every vector in a prefix file. Equal prefixes thus pack as equal tokens do."""
    return -1 - index - residual * RESIDUAL_IDS


# In these architectures, only attention and the gated delta layer look back along a row. Each is tested.
PACKABLE = (
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    *("llama", "mistral", "olmo2", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)


def packing_fault(config: dict[str, Any]) -> str | None:
    """Return the reason why a text model's sequences cannot be packed, or None."""
    sliding = config.get("sliding_window") and config.get("use_sliding_window", True)
    kinds = set(config.get("layer_types") or ["sliding" if sliding else "full_attention"])
    if config.get("model_type") not in PACKABLE:
        return f"posttrain does not know the architecture '{config.get('model_type')}'"
    if not kinds <= {"full_attention", "linear_attention"}:
        return "it has sliding-window attention"
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"):  # Older configs have `type`.
        return "its positions depend on the length of the row"
    if config.get("attention_dropout"):
        return "it has dropout in its attention"
    if "linear_attention" in kinds and config.get("hidden_act", "silu") not in ("silu", "swish"):
        return "its convolution has another activation than SiLU"
    return None


@dataclass(frozen=True)
class TokenCounts:
    tokens: int = 0
    scored: int = 0
    pairs: float = 0  # The pairs of a query and a key that it attends to.

    def __add__(self, other: Self) -> "TokenCounts":
        return TokenCounts(self.tokens + other.tokens, self.scored + other.scored, self.pairs + other.pairs)


@dataclass(frozen=True)
class ModelDims:
    context: int
    vocabulary: int
    hidden: int
    tied: bool
    full_layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # The width that a token passes through. In a mixture, it is that of its chosen experts together.
    stored_mlp: int  # In a mixture, the width of all experts together.
    linear_layers: int = 0
    key_heads: int = 0
    value_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    experts: int = 0
    chosen_experts: int = 0
    expert_width: int = 0
    unpackable: str | None = None  # The reason why its sequences cannot be packed.

    @classmethod
    def of(cls, config: dict[str, Any]) -> "ModelDims | None":
        """Return None for a config that names its sizes in some other way."""
        text = config.get("text_config", config)
        try:
            layers, heads = text["num_hidden_layers"], text["num_attention_heads"]
            kinds = text.get("layer_types") or []
            every = text.get("full_attention_interval", 4) if "linear_key_head_dim" in text else 1
            linear = kinds.count("linear_attention") if kinds else layers - layers // every
            experts, width = text.get("num_experts") or text.get("num_local_experts"), text.get("moe_intermediate_size")
            width, shared = width or text["intermediate_size"], text.get("shared_expert_intermediate_size", 0)
            return cls(
                context=text["max_position_embeddings"],
                vocabulary=text["vocab_size"],
                hidden=text["hidden_size"],
                tied=config.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
                full_layers=layers - linear,
                heads=heads,
                kv_heads=text.get("num_key_value_heads") or heads,
                head_size=text.get("head_dim") or text["hidden_size"] // heads,
                mlp=width * text["num_experts_per_tok"] + shared if experts else width,
                stored_mlp=width * experts + shared if experts else width,
                linear_layers=linear,
                key_heads=text.get("linear_num_key_heads", 0),
                value_heads=text.get("linear_num_value_heads", 0),
                key_size=text.get("linear_key_head_dim", 0),
                value_size=text.get("linear_value_head_dim", 0),
                experts=experts or 0,
                chosen_experts=text["num_experts_per_tok"] if experts else 0,
                expert_width=width if experts else 0,
                unpackable=packing_fault(text),
            )
        except (KeyError, TypeError):
            return None

    @property
    def layers(self) -> int:
        return self.full_layers + self.linear_layers

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def convolved(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def _layer_parameters(self, mlp: int) -> int:
        """Count the layers' matrices at this MLP width. Hybrid models gate attention, which doubles its queries."""
        full = self.head_size * ((3 if self.linear_layers else 2) * self.heads + 2 * self.kv_heads)
        linear = self.convolved + 2 * self.value_heads * (self.value_size + 1)
        return self.hidden * (self.full_layers * full + self.linear_layers * linear + self.layers * 3 * mlp)

    @property
    def body(self) -> int:
        """Count the parameters of the layers' matrices. Norms and routers are too small to matter."""
        return self._layer_parameters(self.stored_mlp)

    @property
    def routed(self) -> int:
        """Count the parameters of the experts that a router chooses from."""
        return 3 * self.layers * self.experts * self.hidden * self.expert_width

    @property
    def parameters(self) -> int:
        return self.body + self.embedding * (1 if self.tied else 2)

    def adapters(self, rank: int) -> int:
        """Estimate the number of LoRA's parameters."""
        return rank * self.layers * (18 * self.hidden + 3 * self.mlp)

    def flops(self, work: TokenCounts, frozen: bool = False) -> float:
        """Count a forward and a backward pass, without recomputation. Frozen matrices need no gradient."""
        matrices = work.tokens * self._layer_parameters(self.mlp) + work.scored * self.embedding
        attention = 2 * work.pairs * self.full_layers * self.heads * self.head_size
        recurrence = 3 * work.tokens * self.linear_layers * self.value_heads * self.key_size * self.value_size
        return (4 if frozen else 6) * matrices + 6 * (attention + recurrence)
