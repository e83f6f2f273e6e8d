"""Writes `status.training` to the DPOJob, with the pod's own token."""

import json
import os
import ssl
import urllib.request
from pathlib import Path
from typing import Any

from dpojob_api import API_VERSION, PLURAL
from dpojob_api.handoff import Owner
from dpojob_api.status import TrainingStatus


def _readable(value: Any) -> Any:
    """Four digits are enough for `kubectl get`. `metrics.jsonl` has them all."""
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def patch_training_status(account: Path, name: str, owner: Owner, progress: TrainingStatus) -> None:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://{f'[{host}]' if ':' in host else host}:{port}"
    # The uid keeps a late pod from writing to a new DPOJob of the same name. A null clears its field.
    training = _readable(progress.model_dump(mode="json", by_alias=True))
    request = urllib.request.Request(
        f"{server}/apis/{API_VERSION}/namespaces/{owner.namespace}/{PLURAL}/{name}/status",
        data=json.dumps({"metadata": {"uid": owner.uid}, "status": {"training": training}}).encode(),
        method="PATCH",
        headers={
            # The kubelet rotates the token, so it is read each time.
            "Authorization": f"Bearer {(account / 'token').read_text().strip()}",
            "Content-Type": "application/merge-patch+json",
        },
    )
    trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=account / "ca.crt"))
    # A proxy that is set for downloads cannot reach the cluster's own API.
    urllib.request.build_opener(urllib.request.ProxyHandler({}), trust).open(request, timeout=10).close()
