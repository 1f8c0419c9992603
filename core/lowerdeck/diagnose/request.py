"""The arguments of one lowering, kept so that they can be applied to other programs."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from lowerdeck.api import lower
from lowerdeck.errors import InputError
from lowerdeck.lowered import Lowered
from lowerdeck.passes.manager import Pass
from lowerdeck.pipeline.choices import Choices
from lowerdeck.pipeline.preparation import working_copy
from lowerdeck.runners import Runner


@dataclass(frozen=True)
class Request:
    """The fields are arguments of `lowerdeck.lower`."""

    target: Any  # a target, or a dict of them by method
    calibration: Any = None
    calibration_method: Any = "histogram"
    keep_on_host: Sequence[str] = ()
    precision: Mapping[str, str] = field(default_factory=dict)
    runner: str | Runner | None = None
    passes: Sequence[Pass] = ()
    external_weights: bool = False
    constant_methods: Mapping[str, Any] | None = None
    verify: bool = True
    repair: bool = True
    fallback: Any = None
    max_detections: int | None = None
    recover: bool = False
    min_snr_db: float | None = None
    metric: Any = None
    min_metric: float | None = None

    def lower(self, model: Any) -> Lowered:
        return lower(model, **vars(self))

    def narrowed_to(self, part: ExportedProgram) -> "Request":
        """For a part of the model, which has inputs of its own and only some of the modules."""
        copy = working_copy(part)

        def matches(selector: str) -> bool:
            with contextlib.suppress(InputError):
                Choices(selector, {}, []).apply([copy], strict=True)
                return True
            return False

        return dataclasses.replace(
            self,
            calibration=None,
            recover=False,
            min_snr_db=None,
            metric=None,
            min_metric=None,
            keep_on_host=list(filter(matches, self.keep_on_host)),
            precision={key: name for key, name in self.precision.items() if matches(key)},
        )
