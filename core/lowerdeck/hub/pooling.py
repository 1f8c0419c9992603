"""Makes one embedding of a model's states, as its sentence-transformers files say."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import cached_file

from lowerdeck.errors import InputError
from lowerdeck.util import files

# Each takes states of [1, tokens, width] and a mask of [1, tokens, 1]. Several join in this order.
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls_token": lambda x, mask: x[:, 0],
    "max_tokens": lambda x, mask: x.where(mask > 0, x.amin(1, True)).amax(1),
    "mean_tokens": lambda x, mask: (x * mask).sum(1) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda x, mask: (x * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean_tokens": lambda x, mask: _MODES["mean_tokens"](x, mask * mask.cumsum(1)),
    "lasttoken": lambda x, mask: x[0].index_select(0, (mask * mask.cumsum(1)).argmax(1)[0]),
}


class Pooling(nn.Module):
    """Pools the tokens that are not padding, and then applies any dense layers and the norm."""

    def __init__(self, modes: list[str], *layers: nn.Module) -> None:
        super().__init__()
        self._modes, self.layers = modes, nn.Sequential(*layers)

    def forward(self, states: Tensor, mask: Tensor | None) -> Tensor:
        mask = torch.ones_like(states[..., :1]) if mask is None else mask[..., None].float()
        return self.layers(torch.cat([_MODES[each](states, mask) for each in self._modes], 1))


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x)


class SentenceFiles:
    """The files that sentence-transformers adds to a checkpoint, which may have none."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self.modules = self._json("modules.json") or []

    def longest(self) -> int | None:
        settings = self._json("sentence_bert_config.json") if self.modules else None
        return (settings or {}).get("max_seq_length")

    def pooling(self) -> Pooling:
        """Without the files it is the mean, as in that library."""
        modes, layers = ["mean_tokens"], list[nn.Module]()
        for module in self.modules:
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling":
                modes = self._modes(self._json(f"{folder}/config.json") or {})
            elif kind == "Dense":
                layers += self._dense(folder)
            elif kind == "Normalize":
                layers.append(_Normalize())
            elif kind != "Transformer" or folder:
                raise InputError(f"{self._name} has a {kind} module: write a file.py for it")
        return Pooling(modes, *layers)

    def _modes(self, settings: dict[str, Any]) -> list[str]:
        named = settings.get("pooling_mode") or []
        named = [named] if isinstance(named, str) else named
        found = [each for name in named for each in _MODES if each.split("_token")[0] == name]
        found = found or [each for each in _MODES if settings.get(f"pooling_mode_{each}")]
        if not found:
            raise InputError(f"{self._name} names no pooling that is known: {settings}")
        return found

    def _dense(self, folder: str) -> list[nn.Module]:
        settings, path = (
            self._json(f"{folder}/config.json"),
            self._path(f"{folder}/model.safetensors"),
        )
        activation = (settings or {}).get("activation_function", "Tanh").rpartition(".")[2]
        if not (settings and path and activation in nn.modules.__all__):
            raise InputError(f"{self._name} has a layer that cannot be read, in {folder}")
        layer = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
        nn.ModuleDict({"linear": layer}).load_state_dict(safetensors.torch.load_file(path))
        return [layer, getattr(nn, activation)()]

    def _json(self, file: str) -> Any:
        return (path := self._path(file)) and json.loads(files.read_text(path))

    def _path(self, file: str) -> Path | None:
        found = cached_file(
            self._name, file, revision=self._revision, _raise_exceptions_for_missing_entries=False
        )
        files.keep(*[Path(found)] if found else ())
        return Path(found) if found else None
