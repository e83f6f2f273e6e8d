"""The few API calls that the operator makes, on plain dictionaries.

The generated models would drop or refuse fields of a `podTemplate` that are newer than the client library.
"""

import json
from collections.abc import Callable

from kubernetes.aio.client import ApiClient, Configuration

from dpojob_api.schema import Json


class Refused(Exception):
    """The API server answered with an error."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class NotLeading(Exception):
    """A replica that does not hold the Lease tried to write."""

    pass


def connect(connection: Configuration) -> ApiClient:
    # Like kopf's watches, it ignores proxy variables. Looking for them takes a thread at each request.
    connection.client_session_kwargs = {"trust_env": False}
    return ApiClient(connection)


class Client:
    """Calls the API server, and writes only while `may_write` allows it."""

    def __init__(self, api: ApiClient, may_write: Callable[[], bool] = lambda: True) -> None:
        self._api, self.may_write = api, may_write

    async def _call(self, method: str, path: str, body: Json | list[Json] | None = None, **query: str) -> Json:
        # Checked at each write, because a process can be frozen in the middle of a reconcile.
        if method != "GET" and not self.may_write():
            raise NotLeading
        patch = "json-patch+" if isinstance(body, list) else "merge-patch+"
        content = f"application/{patch if method == 'PATCH' else ''}json"
        _, url, headers, *_ = await self._api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content},
            auth_settings=["BearerToken"],
        )
        response = await self._api.call_api(method, url, headers, body, _request_timeout=30)
        text = (await response.read()).decode()
        if response.status >= 400:
            raise Refused(response.status, json.loads(text).get("message", text) if text.startswith("{") else text)
        result: Json = json.loads(text)
        return result

    async def get(self, path: str) -> Json | None:
        try:
            return await self._call("GET", path)
        except Refused as error:
            if error.code != 404:
                raise
            return None

    async def items(self, path: str, **query: str) -> list[Json]:
        found: list[Json] = (await self._call("GET", path, None, **query))["items"]
        return found

    async def create(self, resource: Json, **query: str) -> Json:
        path = collection(resource["apiVersion"], resource["kind"], resource["metadata"]["namespace"])
        # Otherwise a misspelt field of a podTemplate would be dropped in silence.
        return await self._call("POST", path, resource, fieldValidation="Strict", **query)

    async def patch(self, path: str, changes: Json | list[Json]) -> None:
        """Sends a list as a JSON patch, and a mapping as a merge patch."""
        await self._call("PATCH", path, changes)

    async def delete(self, path: str, uid: str) -> None:
        try:
            await self._call("DELETE", path, {"propagationPolicy": "Background", "preconditions": {"uid": uid}})
        except Refused as error:
            if error.code != 404:
                raise


def collection(api_version: str, kind: str, namespace: str) -> str:
    """The API path of a namespace's objects of one kind."""
    plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}/namespaces/{namespace}/{plural.lower()}"
