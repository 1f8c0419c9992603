"""The accuracy that a program has to reach."""

from dataclasses import dataclass

from lowerdeck.options import Options
from lowerdeck.report import Evaluation


@dataclass(frozen=True)
class Bar:
    min_snr_db: float | None = None
    min_metric: float | None = None

    @classmethod
    def of(cls, options: Options) -> "Bar | None":
        """The user's own floor, if there is one."""
        floor = cls(options.min_snr_db, options.min_metric)
        return None if floor == cls() else floor

    def shortfall(self, found: Evaluation) -> str | None:
        """The figure that is too low, if one is. With no float output, there is none in dB."""
        ratio, least = found.snr_db, self.min_snr_db
        if least is not None and ratio is not None and not ratio >= least:
            return f"{ratio:.1f} dB, and min_snr_db is {least:g}"
        if self.min_metric is not None and not (found.metric or 0) >= self.min_metric:
            return f"a metric of {found.metric:.6g}, and min_metric is {self.min_metric:g}"
        return None
