"""The package's exceptions. Each is also the built-in one that fits, if any does."""


class Error(Exception):
    """Any failure of rucx's. That of a request names the operation, and the peer if it is known."""

    status: str = ""
    """The name of the Rust API's `Status`, such as `ConnectionReset`."""
    vendor_code: int = 0
    """The kernel's or the device's own number for the failure, or 0."""
    nbytes: int = 0
    """The whole length of a truncated message, or what a stream receive got before it failed."""


class EndpointError(Error, ConnectionError):
    """The endpoint takes no more operations. Other endpoints go on."""


class PeerLostError(EndpointError):
    """The peer has died, closed its end or stopped answering."""


class UnreachableError(EndpointError):
    """No transport leads to the peer, or nothing listens at its address."""


class RejectedError(EndpointError):
    """The peer's listener has turned this client away."""


class ClosedError(EndpointError):
    """The endpoint has been closed, or its stream shut down."""


class TimedOutError(Error, TimeoutError):
    """The timeout of a `wait` has passed."""


class CanceledError(Error):
    """The request was cancelled, or its endpoint, listener or worker was closed under it."""


class TruncatedError(Error):
    """The message was longer than the buffer. `nbytes` has its length."""


class EndOfStreamError(Error, EOFError):
    """The peer ended its stream after `nbytes` of an exact receive. The endpoint goes on."""


class AccessError(Error):
    """A key or an address is damaged, lacks the right, or has been unmapped or revoked."""


class OutOfRangeError(Error, IndexError):
    """The bytes lie outside their region, or an index outside its batch."""


class InvalidArgumentError(Error, ValueError):
    """An argument or a setting has a wrong value."""


class BadBufferError(InvalidArgumentError, BufferError):
    """The object cannot be used in place: it is not contiguous, or is read-only and a target."""


class UnsupportedError(Error):
    """The transport, device or process cannot do this."""


class ResourceError(Error):
    """Memory, descriptors or a device is lacking, or a port is in use."""


_CLASSES: dict[str, type[Error]] = {
    "BadBuffer": BadBufferError,
    "Busy": ResourceError,
    "Canceled": CanceledError,
    "ConnectionReset": PeerLostError,
    "EndOfStream": EndOfStreamError,
    "ExceedsLimit": ResourceError,
    "InvalidAddress": AccessError,
    "InvalidParam": InvalidArgumentError,
    "NoDevice": ResourceError,
    "NoElement": InvalidArgumentError,
    "NoMemory": ResourceError,
    "NoResource": ResourceError,
    "NotConnected": ClosedError,
    "OutOfRange": OutOfRangeError,
    "PeerTimeout": PeerLostError,
    "Rejected": RejectedError,
    "TimedOut": TimedOutError,
    "Truncated": TruncatedError,
    "Unreachable": UnreachableError,
    "Unsupported": UnsupportedError,
}

# So that a traceback shows the name to catch.
for _class in (Error, EndpointError, *_CLASSES.values()):
    _class.__module__ = "rucx"


def from_status(status: str, message: str, vendor_code: int, nbytes: int) -> Error:
    error = _CLASSES.get(status, Error)(message)
    error.status, error.vendor_code, error.nbytes = status, vendor_code, nbytes
    return error
