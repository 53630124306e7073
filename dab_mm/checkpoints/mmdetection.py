"""MMDetection's checkpoints. Their tensors have our names; their config is text, to be parsed."""

import ast
from contextlib import suppress
from typing import Any

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.weights import Weights

_OUR_DETECTORS = ("ConditionalDETR", "DABDETR", "DETR", "DINO", "DeformableDETR")


def read(source: str, weights: Weights, contents: dict[str, Any]) -> Checkpoint:
    meta = contents.get("meta", {})
    checkpoint = Checkpoint(source, weights, classes=classes_in(meta), contents=contents)
    if isinstance(text := meta.get("cfg"), str):
        config = parse_config(text)
        if isinstance(model := config.get("model"), dict):
            if (name := str(model.get("type")).removeprefix("mmdet.")) in _OUR_DETECTORS:
                model["type"] = f"dab_mm.{name}"
            checkpoint.config = config
        else:
            checkpoint.why_no_config = "its config is not plain data"
    return checkpoint


def classes_in(meta: dict[str, Any]) -> tuple[str, ...] | None:
    dataset_meta = meta.get("dataset_meta") or {}
    classes = dataset_meta.get("classes") or dataset_meta.get("CLASSES") or meta.get("CLASSES")
    return tuple(classes) if isinstance(classes, list | tuple) else None


def parse_config(text: str) -> dict[str, Any]:
    """Those assignments in `text` that hold nothing but literals and ``dict(...)``."""
    config: dict[str, Any] = {}
    with suppress(SyntaxError):
        for statement in _DictCalls().visit(ast.parse(text)).body:
            match statement:
                case ast.Assign(targets=[ast.Name(name)], value=value):
                    with suppress(ValueError, TypeError):
                        config[name] = ast.literal_eval(value)
    return config


class _DictCalls(ast.NodeTransformer):
    """Rewrites ``dict(a=1)`` and ``dict({"a": 1})`` as the literal."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match self.generic_visit(node):
            case ast.Call(ast.Name("dict"), [], keywords) if all(item.arg for item in keywords):
                keys: list[ast.expr | None] = [ast.Constant(item.arg) for item in keywords]
                return ast.Dict(keys, [item.value for item in keywords])
            case ast.Call(ast.Name("dict"), [ast.Dict() as literal], []):
                return literal
        return node
