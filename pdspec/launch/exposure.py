"""The warning for a server whose clients' key also runs the cluster."""

import logging
from argparse import Namespace

from pdspec.launch.hosts import is_loopback
from pdspec.launch.settings import api_key, cluster_token

log = logging.getLogger(__name__)


def warn_of_shared_key(args: Namespace) -> None:
    """For any command. Without a cluster token of its own, the API key stands in for one."""
    if not hasattr(args, "host") or is_loopback(args.host):
        return
    if getattr(args, "supervised_socket", None) is not None:  # a worker of `pdspec up`, which has no clients
        return
    key = api_key(args)
    if key and cluster_token(args) in (None, key):
        log.warning(
            "On --host %s, any client with the API key can also use /admin, and so cordon workers or change their "
            "roles. Give a different --cluster-token (or PDSPEC_CLUSTER_TOKEN), the same for all of the cluster",
            args.host,
        )
