"""The accuracy that a program has to reach: by default, or by the user's own floor."""

import math
from dataclasses import dataclass

from lowerdeck.options import Metric, Options
from lowerdeck.report import Evaluation


@dataclass(frozen=True)
class Bar:
    quality_db: float
    agreement: float  # in the top class, where float is clear about it

    def shortfall(self, found: Evaluation) -> str | None:
        """The figure that is too low, if one is."""
        if found.quality_db is not None and not found.quality_db >= self.quality_db:
            if found.divergence is None or found.quality_db == found.snr_db:
                return f"{found.quality_db:.1f} dB from float"
            return (
                f"{found.quality_db:.1f} dB from float, by a divergence of {found.divergence:.3g}"
            )
        if found.clear_agreement is not None and found.clear_agreement < self.agreement:
            return f"right in {found.clear_agreement:.0%} of float's clear top classes"
        return None


# A program under the first is mended, and one that stays under the second is refused.
GOOD, USEFUL = Bar(20, 0.9), Bar(10, 0.5)


@dataclass(frozen=True)
class Floor:
    min_snr_db: float | None
    metric: Metric | None
    min_metric: float | None

    @classmethod
    def of(cls, options: Options) -> "Floor | None":
        if options.min_snr_db is None and options.min_metric is None:
            return None
        return cls(options.min_snr_db, options.metric, options.min_metric)

    @property
    def takes_anything(self) -> bool:
        return self.min_snr_db == -math.inf and self.min_metric is None

    def shortfall(self, found: Evaluation) -> str | None:
        """The figure that is too low, if one is. With no float output, there is none in dB."""
        ratio, least = found.snr_db, self.min_snr_db
        if least is not None and ratio is not None and not ratio >= least:
            return f"{ratio:.1f} dB, and min_snr_db is {least:g}"
        if self.min_metric is not None and not (found.metric or 0) >= self.min_metric:
            return f"a metric of {found.metric:.6g}, and min_metric is {self.min_metric:g}"
        return None
