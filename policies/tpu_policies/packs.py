"""The rules of a pack, loaded into this process so that a program can apply them itself."""

import runpy
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from pulumi_policy import PolicyPack

from tpu_policies.rule import Rule
from tpu_policies.server import RulePack
from tpu_pools.errors import SpecError

_LOADING = threading.Lock()


class _Served(BaseException):
    """Raised, with the pack, to end a pack's program where it would start its server."""


def rules_of(pack: Path) -> Mapping[str, Rule] | None:
    """A pack's rules by name. None if `serve` does not make it, as only Pulumi can run that."""
    main = pack / "__main__.py"
    try:
        served = _run(main) if main.exists() else None
    except (Exception, SystemExit) as error:
        why = f"{type(error).__name__}: {error}"
        raise SpecError.at(str(main), f"cannot be loaded: {why}; mend it") from None
    return served.rules if isinstance(served, RulePack) else None


def _run(main: Path) -> object:
    """The pack that the program makes. Its own modules are forgotten, since they may be edited."""

    def stop(pack: PolicyPack, *_: object, **__: object) -> NoReturn:
        raise _Served(pack)

    with _LOADING:
        start, loaded = PolicyPack.__init__, set(sys.modules)
        PolicyPack.__init__ = stop  # type: ignore[method-assign, assignment]
        sys.path.insert(0, str(main.parent))
        try:
            runpy.run_path(str(main), run_name="__main__")
        except _Served as served:
            return served.args[0]
        finally:
            PolicyPack.__init__ = start  # type: ignore[method-assign]
            sys.path.remove(str(main.parent))
            own = {path.stem for path in main.parent.iterdir()} - loaded
            for name in [name for name in sys.modules if name.partition(".")[0] in own]:
                del sys.modules[name]
    return None
