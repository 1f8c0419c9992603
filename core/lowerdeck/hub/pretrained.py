"""Exports the model that `hf:NAME` or `timm:NAME` means, for inputs of its own processor."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError
from lowerdeck.frontend.export import export
from lowerdeck.hub import checkpoints, tasks
from lowerdeck.hub.pooling import SentenceFiles
from lowerdeck.hub.processors import Inputs, Pictures, Processor, processor_of

_COMMIT = re.compile(r"[0-9a-f]{40}")
_Head = Callable[[Any, Inputs], Any]


class _ForTask(nn.Module):
    """Takes the processor's tensors by name, and returns only what the task needs."""

    def __init__(self, model: nn.Module, head: _Head, *parts: nn.Module) -> None:
        super().__init__()
        self.model, self.parts, self._head = model, nn.ModuleList(parts), head
        self.eval()

    def forward(self, **inputs: Tensor) -> Any:
        return self._head(self.model, inputs)


def load(spec: str, task: str | None, revision: str | None) -> tuple[nn.Module, Processor]:
    library, _, name = spec.partition(":")
    task = task and tasks.task_named(task)
    return (_from_timm if library == "timm" else _from_transformers)(name, task, revision)


def may_change(spec: str, revision: str | None) -> bool:
    """Whether the hub may have other weights under this name tomorrow."""
    return not (Path(spec.partition(":")[2]).is_dir() or _COMMIT.fullmatch(revision or ""))


def exported(
    model: nn.Module, processor: Processor, is_dynamic: bool, buckets: Mapping[str, Sequence[int]]
) -> ExportedProgram:
    """An axis is dynamic if the processor gives it several sizes, unless the target needs one."""
    if not (is_dynamic or buckets):
        processor.fix_size()
    extremes, example = processor.extremes(), processor.example()
    dims: dict[tuple[int, ...], Dim] = {}
    shapes: dict[str, dict[int, Dim]] = {name: {} for name in example}
    for name, axis in ((name, axis) for name, x in example.items() for axis in range(x.ndim)):
        sizes = tuple(each[name].shape[axis] for each in extremes)
        if len(set(sizes)) > 1 and not processor.lengths:
            called = (
                processor.axes[len(dims)] if len(dims) < len(processor.axes) else f"{name}_{axis}"
            )
            dim = Dim(called, min=min(sizes), max=max(sizes))
            shapes[name][axis] = dims.setdefault(sizes, dim)
    if len(processor.axes) == 1:
        processor.lengths = processor.lengths or buckets.get(processor.axes[0], ())
    return export(model, (), example, {"inputs": shapes} if dims else None)


def _from_transformers(name: str, task: str | None, revision: str | None) -> tuple[Any, Processor]:
    config = checkpoints.load_config(name, revision)
    with checkpoints.loading(name):
        sentences = SentenceFiles(name, revision)
    task = task or (tasks.EMBEDDINGS if sentences.modules else tasks.own_task(name, config))
    wanted = tasks.TASKS[task]
    model, missing = checkpoints.load_model(name, f"AutoModel{wanted.kind}", revision)
    is_pooled = not any(key.startswith("pooler.") for key in missing)
    unread = {
        model.get_parameter(key): key for key in missing & dict(model.named_parameters()).keys()
    }
    checkpoints.require_weights(name, model, missing - {*unread.values()})
    if task == tasks.EMBEDDINGS and config.is_encoder_decoder:
        model = model.get_encoder()
    takes = inspect.signature(model.forward).parameters
    limits = [sentences.longest(), getattr(config, "max_position_embeddings", None)]
    with checkpoints.loading(name):
        processor, pooling = processor_of(name, revision, takes, limits), sentences.pooling()
    fixed = {"return_dict": True} | ({"use_cache": False} if "use_cache" in takes else {})

    def head(model: Any, inputs: Inputs) -> Any:
        found = model(**inputs, **fixed)
        if wanted.outputs:
            return tuple(found[each] for each in wanted.outputs)
        if not isinstance(processor, Pictures):
            mask = inputs.get("attention_mask") if "input_ids" in inputs else None
            return pooling(found.last_hidden_state, mask)
        pooled = found.get("pooler_output") if is_pooled else None
        return found.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)

    if unread:  # Some are only for training, or for another task.
        found = pytree.tree_leaves(head(model, processor.example()))
        slopes = torch.autograd.grad([x.sum() for x in found], [*unread], allow_unused=True)
        read = [key for key, x in zip(unread.values(), slopes, strict=True) if x is not None]
        checkpoints.require_weights(name, model, read)
    return _ForTask(model, head, pooling), processor


def _from_timm(name: str, task: str | None, revision: str | None) -> tuple[Any, Processor]:
    import timm

    if task not in (None, "image-classification", tasks.EMBEDDINGS):
        raise InputError(f"a timm model is for image-classification or embeddings, not {task}")
    where = name
    if Path(name).is_dir():
        checkpoints.keep_files(name)
        where = f"local-dir:{name}"
    elif "/" in name or revision:
        where = f"hf-hub:{name if '/' in name else f'timm/{name}'}" + f"@{revision}" * bool(
            revision
        )
    with checkpoints.loading(name):
        model: Any = timm.create_model(where, pretrained=True, exportable=True)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    if task == tasks.EMBEDDINGS:
        model.reset_classifier(0)
    processor = Pictures(lambda picture: transform(picture)[None])
    return _ForTask(model, lambda model, inputs: model(*inputs.values())), processor
