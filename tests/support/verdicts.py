"""Whether pydantic and the API server accept a manifest."""

import json

from dpojob_api.spec.manifest import ManifestError, load, parse


def both(plane, path):
    """Reads a manifest with kubectl and then with dpojob. Each gives the spec that it read, or its error message."""
    result = plane.admin.attempt("apply", "--dry-run=server", "-o", "json", "-f", path)
    theirs = parse(json.loads(result.stdout)).spec if result.returncode == 0 else result.stderr
    try:
        return theirs, load(path).spec
    except ManifestError as error:
        return theirs, str(error)


def verdicts(plane, tmp_path, text):
    """Like `both`, for the text of a manifest."""
    (tmp_path / "job.yaml").write_text(text, encoding="utf-8")
    return both(plane, tmp_path / "job.yaml")
