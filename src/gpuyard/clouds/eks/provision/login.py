"""The bearer token with which EKS's API server learns who we are."""

import base64
from datetime import UTC, datetime, timedelta
from typing import Any

from gpuyard.clouds.eks.aws import Aws, translate_errors

EXEC_API = "client.authentication.k8s.io/v1beta1"
# EKS accepts a token for 15 minutes, whatever the URL in it says.
_TOKEN_LIFETIME = timedelta(minutes=14)


def credential(cluster: str, region: str = "") -> dict[str, Any]:
    """An ExecCredential. The token is a signed request to STS, which EKS sends in our place."""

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
