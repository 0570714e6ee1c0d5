"""The reference is read from the source, but the estimators' docstrings are completed on import."""

import inspect
from typing import Any

import griffe


class SharedSettings(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **others: Any) -> None:
        if any(str(each.value) == "with_settings" for each in cls.decorators):
            cls.docstring.value = inspect.getdoc(griffe.dynamic_import(cls.path))
