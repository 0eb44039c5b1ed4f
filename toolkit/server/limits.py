"""The server's limits on concurrency and time. `toolkit.protocol.limits` has those on a request's size."""

MAX_QUEUE = 1024  # sequences that were admitted and are not yet sent in full

UPLOAD_TIMEOUT_SECONDS = 60  # for a request's body to arrive
SEND_TIMEOUT_SECONDS = 120  # a client that reads nothing for this long is disconnected
KEEP_ALIVE_SECONDS = 75  # longer than clients keep idle connections, so that the client closes first
DRAIN_SECONDS = 60
