"""Says which figures of a program got worse than a baseline's, by more than a threshold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_COUNTS = ("partitions", "host_ops")  # One more of these is too many.
_SHARES = ("top_class_agreement", "metric")  # Higher is better.


@dataclass(frozen=True)
class Thresholds:
    growth_percent: float = 5.0  # of bytes, RAM and cost
    db: float = 2.0

    def worsened(self, before: Mapping[str, float], after: Mapping[str, float]) -> Iterator[str]:
        """Only the figures that both have are compared."""
        for name in (each for each in before if each in after):
            old, new = before[name], after[name]
            allowed = 0 if name in _COUNTS else abs(old) * self.growth_percent / 100
            if name == "snr_db":
                if old - new > self.db:
                    yield f"accuracy fell from {old:.1f} to {new:.1f} dB"
            elif name in _SHARES:
                if old - new > allowed:
                    yield f"{name} fell from {old:.4g} to {new:.4g}"
            elif new - old > allowed:
                yield f"{name} rose from {old:,} to {new:,}"
