"""Triton's interpreter patches its language again at each call of a device function, which is most of its time."""

from triton.runtime import interpreter


def patch_once_a_launch(patch):
    run, patch_language, modules = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch(executor, *args, **kwargs):
        modules.clear()
        return run(executor, *args, **kwargs)

    def patch_if_new(function):
        is_new = function.__module__ not in modules
        modules.add(function.__module__)
        return patch_language(function) if is_new else None

    patch.setattr(interpreter.GridExecutor, "__call__", launch)
    patch.setattr(interpreter, "_patch_lang", patch_if_new)
