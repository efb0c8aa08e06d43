"""The fine-tuner's model that stands in for a config, a tree of shapes or a count of parameters."""

import collections
import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from jax_offload.finetune.errors import reading
from jax_offload.finetune.models.attention import Attention
from jax_offload.finetune.models.families import FAMILIES
from jax_offload.finetune.models.layers import Layer
from jax_offload.finetune.models.mlp import Experts, Mlp
from jax_offload.finetune.models.model import Model
from jax_offload.finetune.models.rotary import Rotary

Shape: TypeAlias = tuple[int, ...]

_LAYER_SQUARES = 12  # a usual layer's parameters, over its width squared
_ASPECT = 100  # the usual width over depth
_HEAD_WIDTH = 128
# Families that the fine-tuner lacks. Each is planned as a Llama or a mixture of the same sizes.
_ALIKE = "gemma", "gemma2", "gpt2", "gpt_neox", "granite", "olmo", "olmoe", "qwen2_moe", "smollm3"


class StandIn(NamedTuple):
    model: Model
    layer_axis: int | None = 0  # of the user's stacks; None if the layers are unrolled
    name: str | None = None  # by which the fine-tuner takes the model, if it does
    ungated: int = 0  # the hidden width of the user's MLP, if that has no gate
    table: Shape = ()  # the user's vocabulary and width, if they are not the model's


def _llama(
    tables: int, vocabulary: int, width: int, depth: int, q: int, kv: int, mlp: Mlp | Experts
) -> Model:
    """`q` and `kv` are the widths of all queries and of all keys."""
    head = math.gcd(q, kv, _HEAD_WIDTH)
    attention = Attention(q // head, kv // head, head, Rotary((1.0,) * (head // 2)), 1.0)
    layer = Layer(attention, mlp, FAMILIES["llama"].norms)
    return Model(vocabulary, width, (layer,) * depth, 1e-6, tables < 2, context=1 << 30)


def _rounded(length: float, unit: int = 32) -> int:
    return unit * max(1, round(length / unit))


def _usual_width(size: int) -> float:
    return (size * _ASPECT / _LAYER_SQUARES) ** (1 / 3)


def of_size(size: int) -> Model:
    """A usual transformer. Its small vocabulary takes the parameters that the layers leave."""
    width = _rounded(_usual_width(size), _HEAD_WIDTH if size > 1e7 else 32)
    depth = max(1, round(size / (_LAYER_SQUARES * width**2)))
    left = size // width - depth * (4 * width + 2) - 1
    hidden = 32 * max(1, (left - 1) // (3 * 32 * depth))
    return _llama(1, max(1, left - 3 * hidden * depth), width, depth, width, width, Mlp(hidden))


def _matrices(shapes: Sequence[Shape]) -> list[Shape]:
    return [x for x in shapes if len(x) > 1 and all(x)]


def _width_of(matrices: Sequence[Shape]) -> int:
    """The length of the axis that nearly all matrices share."""
    usual, shares = _usual_width(sum(map(math.prod, matrices))), collections.Counter[int]()
    for shape in matrices:
        shares.update(dict.fromkeys(shape, math.prod(shape)))
    # A stack's depth can be as common, but is far shorter. An MLP's width is in fewer leaves.
    common = [x for x, share in shares.items() if share >= 0.8 * max(shares.values())]
    common = [x for x in common if 10 * x > usual] or common
    return min(common, key=lambda x: (-sum(x in y for y in matrices), abs(math.log(x / usual))))


def _layer_axis(shapes: Sequence[Shape], width: int) -> int | None:
    """Unrolled layers may have an axis of heads or experts, but they have plain matrices too.

    If they have none, their many norms tell them from many short scans.
    """
    matrices = _matrices(shapes)
    largest = max((x for x in matrices if len(x) > 2), key=math.prod, default=None)
    if largest is None or min(matrices.count(largest), shapes.count((width,))) > 12:
        return None
    agree = [sum(x[k] == largest[k] for x in matrices) for k in (0, 1)]
    axis = max((0, 1), key=lambda k: (largest[k] != width, agree[k], -largest[k]))
    depths = {x[axis] for x in matrices if len(x) > 2}
    return axis if sum(len(x) == 2 and x[axis] not in depths for x in matrices) < 4 else None


def _count_of_mlps(counts: collections.Counter[Shape]) -> int:
    """Every layer has one, whatever its attention. It is 0 if the shapes do not tell.

    An MLP's last matrix is the transpose of the others, or half of a gate joined with its twin.
    """
    by_size = collections.defaultdict[int, list[int]](list)
    for shape, count in counts.items():
        by_size[math.prod(shape)].append(count)
    size = max(by_size, key=lambda x: x * sum(by_size[x]), default=0)
    found = by_size[size]
    return min(found) if len(found) > 1 or (found and found == by_size[size // 2]) else 0


def _layers_of(matrices: Sequence[Shape], axis: int | None) -> tuple[int, dict[Shape, float]]:
    """The depth, and how many matrices of each shape a layer has."""
    if axis is None:
        counts, total = collections.Counter(matrices), sum(map(math.prod, matrices))
        depth = min((n for x, n in counts.items() if 50 * n * math.prod(x) > total), default=1)
    else:
        counts, depth = collections.Counter(), 0
        for stack in (x for x in matrices if len(x) > 2):
            counts[stack[:axis] + stack[axis + 1 :]] += stack[axis]
        # Scans of one length are told apart by their MLPs, each of two or three largest matrices.
        for length in {x[axis] for x in matrices if len(x) > 2}:
            sizes = [math.prod(x) for x in matrices if x[axis] == length]
            count = sizes.count(max(sizes))
            depth += length * max(1, count // 3 if count % 3 == 0 else count // 2)
    depth = max(depth, _count_of_mlps(counts))
    return depth, {x: n / depth for x, n in counts.items()}


def of_shapes(shapes: Sequence[Shape], experts_per_token: int) -> StandIn:
    """The transformer that the shapes most likely are, or else a usual one of their size."""
    size, matrices = sum(map(math.prod, shapes)), _matrices(shapes)
    if not matrices:
        return StandIn(of_size(size), None)
    width = _width_of(matrices)
    axis, counts = _layer_axis(shapes, width), collections.Counter(map(frozenset, matrices))
    depths = {x[axis] for x in matrices if len(x) > 2} if axis is not None else set()
    rare = [x for x in matrices if len(x) == 2 and width in x and counts[frozenset(x)] <= 2]
    rare = [x for x in rare if depths.isdisjoint(x)]
    tables = [x for x in rare if math.prod(x) == max(map(math.prod, rare))]
    depth, layer = _layers_of([x for x in matrices if x not in tables], axis)

    # Heads come beside the features that they split, and experts before a whole matrix.
    experts = max((x[0] for x in layer if len(x) == 3 and x[1] == width), default=1)
    lengths = collections.defaultdict[int, float](float)  # beside the width, outside the experts
    for shape in (x for x in layer if len(x) != 3 or x[0] != experts):
        lengths[math.prod(shape) // width] += layer[shape]
    widest = max(lengths, default=0)
    ungated = widest if experts == 1 and round(lengths.get(widest, 0)) == 2 else 0
    if experts == 1 and lengths.pop(widest, 2) < 2:  # a gate that is joined with its twin
        lengths.pop(widest // 2, None)
    around = sum(length * count for length, count in lengths.items())  # twice q, and twice kv
    kv = _rounded(min([around / 4, *(x for x, count in lengths.items() if count >= 2)]))
    q, vocabulary = _rounded(around / 2 - kv, kv), max(map(math.prod, tables), default=width)
    hidden = ((size - len(tables) * vocabulary) / depth / width - 2 * (q + kv + 1)) / 3 / experts
    if around < width or hidden < 16:
        return StandIn(of_size(size), axis, table=(vocabulary // width, width))
    mlp = Experts(_rounded(hidden), experts, min(experts, experts_per_token))
    feed = mlp if experts > 1 else Mlp(mlp.width)
    model = _llama(len(tables), vocabulary // width, width, depth, q, kv, feed)
    return StandIn(model, axis, ungated=ungated)


def _alike(config: Any) -> Model:
    def number(*keys: str) -> Any:
        return next(filter(None, (getattr(config, key, None) for key in keys)), None)

    width, heads = config.hidden_size, config.num_attention_heads
    head = number("head_dim") or width // heads
    hidden = number("moe_intermediate_size", "intermediate_size", "n_inner") or 4 * width
    # GPT's MLP has no gate, so two matrices stand where the stand-in has three.
    mlp: Mlp | Experts = Mlp(_rounded(2 / 3 * hidden) if "gpt" in config.model_type else hidden)
    if experts := number("num_experts"):
        shared = number("shared_expert_intermediate_size")
        mlp = Experts(hidden, experts, config.num_experts_per_tok, shared=shared and Mlp(shared))
    q, kv = heads * head, (number("num_key_value_heads") or heads) * head
    sizes = config.vocab_size, width, config.num_hidden_layers, q, kv
    return _llama(1 if config.tie_word_embeddings else 2, *sizes, mlp)


def of_config(name: str) -> StandIn:
    """`name` is one on Hugging Face, a folder or a file."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it finds no PyTorch
    try:
        import transformers

        from jax_offload.finetune.models import configs, files
    except ImportError as error:
        raise ValueError(
            f"{error}. Reading a MODEL needs the `finetune` extra: install jax-offload again as "
            "you did, but as 'jax-offload[finetune]'. --params needs no extra."
        ) from error
    path = Path(name).expanduser()
    if not (path.is_file() or path.suffix == ".json"):
        path = files.find(name).folder / "config.json"
    elif path.name == "config.json":
        name = str(path.parent)
    written = files.read_json(path)
    try:
        if written.get("model_type") in _ALIKE:
            configs._require_sizes(written)
            with reading("Its sizes"):
                return StandIn(_alike(transformers.AutoConfig.for_model(**written)))
        model = configs.from_config(written)
    except ValueError as error:
        raise ValueError(f"{path}: {error} Or use --params, or give jo.plan the shapes.") from None
    # Like layers are put together, since each run of them is a scan that takes time to plan.
    layers = tuple(collections.Counter(model.layers).elements())
    return StandIn(
        dataclasses.replace(model, layers=layers), 0, name if path.name == "config.json" else None
    )
