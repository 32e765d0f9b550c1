"""Every released name that has since been renamed, and the code that keeps it working. Nothing of ours uses these."""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_STRATEGIES = ("explore", "progress", "follow_up", "review")

RENAMED: dict[str, dict[str, str]] = {
    "curricula": {"SAMPLERS": "CURRICULA", "World": "GoalTools"},
    "advance": {"most_updates": "max_updates"},
    "Agent": {"judge": "policy_and_q"},
    "Context": {"world": "tools"},
    "Engine": {"mind": "collector"},
    "SelfRegulated": {"most": "max_shares", **{f"most_{name}": f"max_{name}" for name in _STRATEGIES}},
    "TrainState": {"players": "collector", "tally": "metrics"},
}
"""For a module, a function or a class: each old attribute or argument, and its new name."""


def setting_key(name: str) -> str:
    """The key under which a setting is stored, given any of its names. Keys never change, as run names hash them."""
    name = "sampler" if name == "curriculum" else re.sub(r"^sampler\.", "curriculum.", name)
    return re.sub(rf"^curriculum\.max_({'|'.join(_STRATEGIES)})$", r"curriculum.most_\1", name)


def current_flag(word: str) -> str:
    """A word of a command line, with an old grouped flag respelled as `--help` has it."""
    return re.sub(
        r"^--curriculum\.most(?=[-_](explore|progress|follow|review))",
        "--curriculum.max",
        re.sub(r"^--sampler\.", "--curriculum.", word),
    )


def with_old_arguments(function: Function, names: Mapping[str, str] | None = None) -> Function:
    """Let a function take its keyword arguments under their old names, which win over the new ones."""
    renamed = RENAMED[function.__name__] if names is None else names

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        old = {new: named.pop(name) for name, new in renamed.items() if name in named}
        return function(*arguments, **named | old)

    return cast(Function, call)


def install() -> None:
    """Put the old names on the engine's modules and classes. `magellax.engine` calls this once."""
    from magellax.engine import Agent, Engine, TrainState, curricula
    from magellax.engine.curricula import optional

    for old, new in RENAMED["curricula"].items():
        setattr(curricula, old, getattr(curricula, new))
        curricula.__all__.append(old)
    for cls in (Agent, curricula.Context, curricula.SelfRegulated, TrainState):
        _alias_class(cls, RENAMED[cls.__name__])
    _alias_mind(Engine)
    # Curriculum had the members of the optional protocols itself, and a subclass may reach them through super().
    for protocol in optional.PROTOCOLS:
        for name, default in optional.members(protocol).items():
            setattr(curricula.Curriculum, name, default)


def _alias_class(cls: Any, names: Mapping[str, str]) -> None:
    """Subclasses, present and future, may use or override a member under either name."""

    def alias(cls: Any) -> None:
        for old, new in names.items():
            if method := next(filter(callable, (vars(cls).get(old), vars(cls).get(new))), None):
                setattr(cls, old, method)
                setattr(cls, new, method)
            elif not hasattr(cls, old):
                setattr(cls, old, property(operator.attrgetter(new)))
        for name in {"__init__", "__new__", "_replace"} & vars(cls).keys():
            setattr(cls, name, with_old_arguments(getattr(cls, name), names))

    def init_subclass(subclass: Any) -> None:
        for old in names.keys() & subclass.__annotations__.keys():  # a field that is given another default
            subclass.__annotations__[names[old]] = subclass.__annotations__.pop(old)
            setattr(subclass, names[old], vars(subclass)[old])
            delattr(subclass, old)
        super(cls, subclass).__init_subclass__()
        alias(subclass)

    for one in (cls, *cls.__subclasses__()):
        alias(one)
    cls.__init_subclass__ = classmethod(init_subclass)


def _alias_mind(engine: Any) -> None:
    """`mind=settings` stands for `collector=TownCollector(settings)`."""
    from magellax.engine import MindSettings
    from magellax.engine.collectors import Episodic, TownCollector

    def converted(value: Any) -> Any:
        return TownCollector(value) if isinstance(value, MindSettings) else value

    init, build = (with_old_arguments(one, RENAMED["Engine"]) for one in (engine.__init__, engine.build.__func__))

    @functools.wraps(init)
    def new_init(self: Any, *arguments: Any, **named: Any) -> None:
        init(self, *arguments, **named)
        object.__setattr__(self, "collector", converted(self.collector) or Episodic())

    @functools.wraps(build)
    def new_build(*arguments: Any, **named: Any) -> Any:
        return build(*arguments, **{name: converted(value) for name, value in named.items()})

    engine.__init__, engine.build = new_init, classmethod(new_build)
    engine.mind = property(lambda self: getattr(self.collector, "mind", None))
