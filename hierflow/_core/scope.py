"""Settings that last until the running study ends, such as the style of its figures."""

import contextlib
from collections.abc import Iterator

_scopes: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def study_scope() -> Iterator[None]:
    """At the end of this block, everything from `keep_for_the_study` is undone."""
    with contextlib.ExitStack() as scope:
        _scopes.append(scope)
        scope.callback(_scopes.pop)
        yield


def keep_for_the_study(setting: contextlib.AbstractContextManager) -> None:
    """Enter `setting` until the study ends. Outside a study, do nothing."""
    if _scopes:
        _scopes[-1].enter_context(setting)
