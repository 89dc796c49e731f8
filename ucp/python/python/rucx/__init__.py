"""Messages, streams and page transfers over shared memory, TCP and InfiniBand.

Each operation starts within its call and returns a `Request`, to `wait()` for or to `await`.
"""

from rucx._errors import (
    AccessError,
    BadBufferError,
    CanceledError,
    ClosedError,
    EndpointError,
    Error,
    InvalidArgumentError,
    OutOfRangeError,
    PeerLostError,
    RejectedError,
    ResourceError,
    TimedOutError,
    TruncatedError,
    UnreachableError,
    UnsupportedError,
)
from rucx._native import (
    Batch,
    Context,
    Endpoint,
    Lease,
    Listener,
    Message,
    Received,
    Region,
    RegionSlice,
    RemoteKey,
    Worker,
    __version__,
)
from rucx._request import Request

__all__ = [
    "AccessError",
    "BadBufferError",
    "Batch",
    "CanceledError",
    "ClosedError",
    "Context",
    "Endpoint",
    "EndpointError",
    "Error",
    "InvalidArgumentError",
    "Lease",
    "Listener",
    "Message",
    "OutOfRangeError",
    "PeerLostError",
    "Received",
    "Region",
    "RegionSlice",
    "RejectedError",
    "RemoteKey",
    "Request",
    "ResourceError",
    "TimedOutError",
    "TruncatedError",
    "UnreachableError",
    "UnsupportedError",
    "Worker",
    "__version__",
]
