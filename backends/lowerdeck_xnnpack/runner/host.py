"""XNNPACK's part in the host runner."""

from lowerdeck.runners import HostLibrary

HOST_LIBRARY = HostLibrary("executorch::backend_xnnpack")
