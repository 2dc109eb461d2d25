"""The name of a layer's range in a trace."""

import re


def module_label(path: str, module: object) -> str:
    # Profilers write names into their JSON unescaped, and TensorFlow's reads what follows a # as arguments.
    return re.sub(r'["#\\\x00-\x1f]', "_", f"module: {path}{' ' * bool(path)}({type(module).__name__})")
