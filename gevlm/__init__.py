"""Find the object that a sentence describes in a 3D scan."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gevlm.data.queries import Answer, Query, QuestionAnswer
    from gevlm.data.scene import Scene
    from gevlm.errors import InputError
    from gevlm.inference.grounder import Grounder
    from gevlm.store import Store

__all__ = ["Answer", "Grounder", "InputError", "Query", "QuestionAnswer", "Scene", "Store"]

_MODULE_BY_EXPORT = {
    "Answer": "data.queries",
    "Grounder": "inference.grounder",
    "InputError": "errors",
    "Query": "data.queries",
    "QuestionAnswer": "data.queries",
    "Scene": "data.scene",
    "Store": "store",
}


def __getattr__(name: str) -> Any:
    # Import lazily, so that commands that do not need torch start quickly.
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'gevlm' has no attribute {name!r}")
    return getattr(import_module(f"gevlm.{_MODULE_BY_EXPORT[name]}"), name)
