"""How a manifest's `origin` refers to another checkpoint or an export."""

import hashlib
from typing import Any

from ..core import layouts, names
from ..core.manifest import Manifest
from .catalog import StoredCheckpoint


def reference(found: StoredCheckpoint) -> dict[str, Any]:
    """`weights` is a digest, since other weights may later be stored at the same URI."""
    run, export = found.uri.removesuffix(f"/{found.folder}") if found.name else found.uri, None
    subfolder = names.EXPORTS if found.contents.layout == layouts.EXPORT else names.KEPT
    if len(parts := run.rsplit("/", 2)) == 3 and parts[1] == subfolder:
        run, export = parts[0], parts[2] if subfolder == names.EXPORTS else None
    return {"run": run, "uri": found.uri, "step": found.step, "export": export, "weights": weights_of(found.contents)}


def weights_of(manifest: Manifest) -> str:
    paths = [entry.path for entry in manifest.files]
    wanted = {*filter(layouts.is_weights, paths), *layouts.weight_shards(paths)}
    facts = sorted((entry.path, entry.size, entry.blocks) for entry in manifest.files if entry.path in wanted)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def recorded(manifest: Manifest, role: str) -> dict[str, Any] | None:
    """The reference to the "base" or the "start", if there is a well-formed one."""
    found = manifest.origin.get(role)
    return found if isinstance(found, dict) and all(isinstance(found.get(key), str) for key in ("run", "uri")) else None
