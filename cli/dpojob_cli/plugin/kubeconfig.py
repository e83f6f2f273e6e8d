"""Reads a kubeconfig to the same effect as kubectl."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Any

from kubernetes.client import Configuration
from kubernetes.config.incluster_config import InClusterConfigLoader
from kubernetes.config.kube_config import ConfigException, KubeConfigLoader, KubeConfigMerger

DEFAULT = "~/.kube/config"
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class _RaiseOnError(logging.Handler):
    """Raises a credential plugin's failure. The library would only log it, and go on unauthenticated."""

    def emit(self, record: logging.LogRecord) -> None:
        raise ConfigException(f"The credential plugin failed: {record.getMessage()}")


def _is_empty(path: str) -> bool:
    try:
        file = Path(path).expanduser()
        # A pipe has no size.
        return not (file.stat().st_size or file.is_fifo())
    except OSError:
        return True


def _in_a_pod() -> tuple[Any, None, str]:
    settings = Configuration()
    InClusterConfigLoader(str(ACCOUNT / "token"), str(ACCOUNT / "ca.crt")).load_and_set(settings)
    return settings, None, (ACCOUNT / "namespace").read_text().strip()


def _log_in(loader: Any) -> Any:
    if any(key == "as" or key.startswith("as-") for key in getattr(loader._user, "value", ())):
        raise ConfigException("Its user impersonates another, which this command cannot do. Use another --context.")
    settings, handler = Configuration(), _RaiseOnError(logging.ERROR)
    logging.root.addHandler(handler)
    try:
        # The library lets a credential plugin talk to the user only if stdout is a terminal, and that may be a pipe.
        with contextlib.redirect_stdout(sys.__stderr__):
            loader.load_and_set(settings)
    finally:
        logging.root.removeHandler(handler)
    if token := getattr(loader, "token", None):
        loader.token = settings.api_key["BearerToken"] = token.strip()
        # The HTTP client's own error would quote it.
        if not (loader.token.isascii() and loader.token.isprintable()):
            raise ConfigException("Its token has a line break or another odd character in it.")
    return settings


def load(paths: str, context: str | None) -> tuple[Any, str | None, str]:
    """The client's settings, the context, and its namespace."""
    if paths == DEFAULT and not context and _is_empty(paths) and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return _in_a_pod()
    merged = KubeConfigMerger(os.pathsep.join(path for path in paths.split(os.pathsep) if not _is_empty(path)))
    if merged.config is None:
        raise ConfigException("It is missing or empty. Set KUBECONFIG or --kubeconfig.")
    # Of several files the library would take the last one's current context, and so another cluster than kubectl.
    context = context or next(
        filter(None, (file.get("current-context") for file in merged.config_files.values())), None
    )
    known = [entry["name"] for entry in merged.config["contexts"].value]
    if context not in known:
        wrong = f'There is no context "{context}"' if context else "No context is current"
        raise ConfigException(f"{wrong}. Give --context one of: {', '.join(known) or 'none'}.")
    # An OIDC refresh token may work only once, so its successor must be saved.
    loader = KubeConfigLoader(merged.config, context, config_base_path=None, config_persister=merged.save_changes)
    return _log_in(loader), str(context), loader.current_context["context"].get("namespace") or "default"
