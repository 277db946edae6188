"""The error of a node whose deployment has no channel contracts."""

from piecework.node.errors import ApiError, api_error


def no_channels() -> ApiError:
    message = (
        "This node's deployment has no channel contracts. Its operator adds them with `piecework "
        "deploy`, and restarts the node."
    )
    return api_error(404, "not_found", message, "channels_not_deployed")
