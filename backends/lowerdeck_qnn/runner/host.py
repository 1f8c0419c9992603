"""QNN's part in the host runner."""

from lowerdeck.runners import HostLibrary
from lowerdeck_qnn import sdk

HOST_LIBRARY = HostLibrary(
    "executorch::backend_qnn", lambda: [sdk.library_folder() / name for name in sdk.NAMES]
)
