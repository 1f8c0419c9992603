"""QNN's builds: a bundle for an Android phone, and its part in the host runner."""

from lowerdeck.registry import RunnerEntry
from lowerdeck_qnn.sdk import LIBRARIES

RUNNER = RunnerEntry("android-qnn", "lowerdeck_qnn.runner.android:AndroidBundle", [LIBRARIES])
