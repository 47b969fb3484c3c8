"""Creates the bearer token for an EKS cluster's API server, as `aws eks get-token` does."""

import base64
from datetime import UTC, datetime, timedelta
from typing import Any

from gpuyard.clouds.eks.aws import Aws, translate_errors

EXEC_API = "client.authentication.k8s.io/v1beta1"
# EKS accepts a token for 15 minutes, whatever the URL in it says.
_TOKEN_LIFETIME = timedelta(minutes=14)


def credential(cluster: str, region: str = "") -> dict[str, Any]:
    """Return an ExecCredential. Its token is a signed STS request, which EKS sends to verify it."""

    def name_cluster(request: Any, **_: object) -> None:
        request.headers["x-k8s-aws-id"] = cluster

    expiry = datetime.now(UTC) + _TOKEN_LIFETIME
    with translate_errors():
        sts = Aws(region).sts
        sts.meta.events.register("before-sign.sts.GetCallerIdentity", name_cluster)
        url = sts.generate_presigned_url("get_caller_identity", ExpiresIn=60, HttpMethod="GET")
    token = "k8s-aws-v1." + base64.urlsafe_b64encode(url.encode()).decode().rstrip("=")
    status = {"token": token, "expirationTimestamp": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}
    return {"apiVersion": EXEC_API, "kind": "ExecCredential", "status": status}
