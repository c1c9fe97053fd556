"""The two errors with which the client refuses a bad argument, or a model that it cannot trace."""

from tensoryard.errors import InvalidArgument, Reason


def bad_request(message: str) -> InvalidArgument:
    return InvalidArgument(Reason.BAD_REQUEST, message)


def export_failed(message: str) -> InvalidArgument:
    return InvalidArgument(Reason.EXPORT_FAILED, message)
