"""Precision recipes: how the three operands of a layer's GEMMs are quantized."""

from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, NamedTuple

from halfstep.errors import InputError, did_you_mean
from halfstep.spec.formats import SCALE_RULES, SCHEMES, Scheme

# Each recipe's scheme, and the options that it has, with their defaults.
_RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8-current": ("fp8-tensor", {"format": "hybrid", "power_of_two": False}),
    "fp8-delayed": ("fp8-tensor", {"format": "hybrid", "amax_history": 1024, "margin": 0}),
    "fp8-row": ("fp8-row", {"format": "e4m3", "power_of_two": True}),
    "fp8-block": ("fp8-block-1d", {"format": "e4m3", "power_of_two": True, "weight_2d": True}),
    "mxfp8": ("mxfp8", {"format": "e4m3", "scale_rule": "up"}),
    "mxfp4": (
        "mxfp4",
        {
            "scale_rule": "up",
            "stochastic_rounding": False,
            "hadamard": True,
            "weight_2d": True,
            "fp8_activations": False,
        },
    ),
    "nvfp4": ("nvfp4", {"stochastic_rounding": True, "hadamard": True, "weight_2d": True}),
}
RECIPES = tuple(_RECIPES)
_CHOICES = {"format": ("e4m3", "hybrid"), "scale_rule": SCALE_RULES}
_RANGES = {"amax_history": range(1, 2**20 + 1), "margin": range(17)}


class Operands(NamedTuple):
    input: Scheme
    weight: Scheme
    gradient: Scheme


@dataclass(frozen=True)
class Recipe:
    """One of the named recipes. An option left at None takes that recipe's default; one that it lacks is an error.

    docs/low-precision.md defines the options, which have the names of the config's `precision` keys.
    """

    name: str
    _: KW_ONLY
    format: str | None = None
    power_of_two: bool | None = None
    amax_history: int | None = None
    margin: int | None = None
    scale_rule: str | None = None
    stochastic_rounding: bool | None = None
    hadamard: bool | None = None
    weight_2d: bool | None = None
    fp8_activations: bool | None = None
    _operands: tuple[Operands, Operands] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        defaults = options_of(self.name)
        for option in OPTIONS:
            value = getattr(self, option)
            if value is None:
                object.__setattr__(self, option, defaults.get(option))
            else:
                _check_option(self.name, option, value)
        object.__setattr__(self, "_operands", (self._schemes(""), self._schemes("fnuz")))

    def __repr__(self) -> str:
        changed = {
            key: getattr(self, key) for key, usual in options_of(self.name).items() if getattr(self, key) != usual
        }
        return f"Recipe({self.name!r}{''.join(f', {key}={value!r}' for key, value in changed.items())})"

    def operands(self, fnuz: bool = False) -> Operands:
        return self._operands[1 if fnuz else 0]

    def _schemes(self, suffix: str) -> Operands:
        base = replace(
            SCHEMES[_RECIPES[self.name][0]],
            rule=self.scale_rule or "up",
            power_of_two=bool(self.power_of_two),
            margin=self.margin or 0,
        )
        if base.scaling in ("mx", "nv"):
            suffix = ""  # these standards fix their elements
        flowing = "e4m3" if self.fp8_activations else base.element
        activations = replace(base, element=flowing + suffix, hadamard=bool(self.hadamard))
        gradient = ("e5m2" if self.format == "hybrid" else flowing) + suffix
        return Operands(
            activations,
            replace(base, element=base.element + suffix, square=bool(self.weight_2d)),
            replace(activations, element=gradient, stochastic=bool(self.stochastic_rounding)),
        )


OPTIONS = tuple(option.name for option in fields(Recipe) if option.init and option.name != "name")


def options_of(name: str) -> dict[str, Any]:
    if not isinstance(name, str) or name not in _RECIPES:
        raise InputError(
            f"There is no recipe {name!r}; there are {', '.join(RECIPES)}.{did_you_mean(str(name), RECIPES)}"
        )
    return _RECIPES[name][1]


def as_recipe(recipe: Recipe | str | None) -> Recipe | None:
    """What the `recipe` argument of a layer means. None and `none` leave it unquantized."""
    if recipe is None or isinstance(recipe, Recipe):
        return recipe
    return None if recipe == "none" else Recipe(recipe)


def _check_option(name: str, option: str, value: Any) -> None:
    if option not in options_of(name):
        owners = [other for other in RECIPES if option in options_of(other)]
        raise InputError(f"{option} is an option of {', '.join(owners)}, not of {name}.")
    if option in _CHOICES:
        sound, takes = value in _CHOICES[option], " or ".join(_CHOICES[option])
    elif option in _RANGES:
        allowed = _RANGES[option]
        sound, takes = type(value) is int and value in allowed, f"a whole number from {allowed[0]} to {allowed[-1]}"
    else:
        sound, takes = isinstance(value, bool), "True or False"
    if not sound:
        raise InputError(f"{option} must be {takes}, not {value!r}.")
