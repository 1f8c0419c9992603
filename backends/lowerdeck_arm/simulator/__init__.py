"""A functional simulator of the Ethos-U55, U65 and U85: it executes what Vela compiles.

What each command means is read from Vela's source, not measured on silicon. Commands run one after
another, so timing, and a missing wait between two of them, cannot be seen. Nothing here imports
torch, and it runs in a worker process, because Vela's weight decoder exits on a corrupt stream.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lowerdeck.errors import ExecutionError
from lowerdeck.worker import Worker, WorkerDied
from lowerdeck_arm.blob import SCRATCH_REGION, Blob

_TIME_LIMIT = 3600.0
_worker = Worker()


def run(blob: Blob, inputs: Sequence[bytes]) -> list[bytes]:
    """One delegate call, as the runtime makes it. Tensors are raw bytes, in the call's order."""
    sizes, wanted = [len(data) for data in inputs], [port.nbytes for port in blob.inputs]
    if sizes != wanted:
        raise ExecutionError(f"the Ethos-U delegate takes inputs of {wanted} bytes, not {sizes}")
    for port in (*blob.inputs, *blob.outputs):
        if port.region != SCRATCH_REGION or not 0 <= port.offset <= blob.scratch_size - port.nbytes:
            raise ExecutionError("an Ethos-U delegate has a tensor outside its scratch buffer")
    # The runtime does not clear the buffer, so a stream must not get away with expecting zeros.
    scratch = bytearray(np.random.default_rng(0).bytes(blob.scratch_size))
    for port, data in zip(blob.inputs, inputs, strict=True):
        scratch[port.offset : port.offset + port.nbytes] = data
    after = run_job(blob.commands, blob.weights, bytes(scratch))
    return [after[port.offset : port.offset + port.nbytes] for port in blob.outputs]


def run_job(commands: bytes, weights: bytes, scratch: bytes, fast_scratch: bool = True) -> bytes:
    """One job, as the driver gets it. Returns what the scratch buffer holds afterwards."""
    try:
        return _worker.call(_run_job, commands, weights, scratch, fast_scratch, timeout=_TIME_LIMIT)
    except WorkerDied as death:
        raise ExecutionError(f"the Ethos-U simulator failed: {death}") from None


def _run_job(commands: bytes, weights: bytes, scratch: bytes, fast_scratch: bool) -> bytes:
    # Only the worker needs Vela's decoder.
    from lowerdeck_arm.simulator.job import execute

    return execute(commands, weights, scratch, fast_scratch)


def operations_in(commands: bytes) -> Counter[str]:
    return _worker.call(_operations_in, commands, timeout=_TIME_LIMIT)


def _operations_in(commands: bytes) -> Counter[str]:
    from lowerdeck_arm.simulator.job import operations

    return operations(commands)
