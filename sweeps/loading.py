"""From a command's words to a checked `Config`.

The sweep's own settings are checked first, since importing the program's code takes seconds. The code is then read
once. If the command carries on a stored sweep, its settings are built again under that sweep's rules.
"""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from search_spaces import Space, SpaceError
from sweeps.config import keys
from sweeps.config.checked import Config, own_values
from sweeps.config.compose import Composed, compose, overridden
from sweeps.config.first_attempts import ScriptGivenAsSpace
from sweeps.config.launch_values import OUTPUT_KEYS, constant_values, kept_values, launch_values
from sweeps.config.overrides import Override
from sweeps.config.program import Program
from sweeps.config.recipes import PATH_KEYS
from sweeps.config.settings import SweepSettings
from sweeps.config.words import as_word
from sweeps.identity import sweep_name
from sweeps.programs.kinds import draft_for, open_program
from sweeps.redaction import HIDDEN, holds_secret, is_redacted, redact, use_secrets
from sweeps.results import resuming
from sweeps.results.folder import SweepFolder
from sweeps.uploads import located
from trainables.errors import SettingError, nearest
from trainables.settings import idle_message, parse, refuse_idle
from trainables.storage import Location

FIXED_PRUNING = {"preset", "checkpoint", "controls", "seeds", "tolerance", "tolerance_abs", "stop_early"}
DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".npz", ".npy", ".pt", ".h5", ".fasta", ".safetensors")


@contextlib.contextmanager
def _refusals_redacted() -> Iterator[None]:
    """A refusal quotes the value that it refuses, and a notebook shows it as it is."""
    try:
        yield
    except (SettingError, SpaceError) as error:
        if (hidden := redact(str(error))) == str(error):
            raise
        raise SettingError(hidden, getattr(error, "key", None)) from None


def load_config(overrides: Sequence[Override]) -> Config:
    """Compose and check a command's settings. If it names a stored sweep, they follow that sweep's rules."""
    return load_composed(compose_space(overrides), overrides)


@_refusals_redacted()
def compose_space(overrides: Sequence[Override]) -> Composed:
    """Merge a command's space and overrides. A script that is given as the space is answered with a draft of one."""
    try:
        return compose(overrides)
    except ScriptGivenAsSpace as given:
        raise draft_for(given.path).refusal() from None


@_refusals_redacted()
def load_composed(composed: Composed, overrides: Sequence[Override]) -> Config:
    """Read the code of one sweep, and check its settings."""
    if composed.tree.get("compare"):
        raise SettingError("This space compares arms, and one sweep is needed here.", "compare", "Add compare=null.")
    space_defaults = resuming.take_default_values(composed)
    launch = launch_values(composed)
    program = open_program(composed, launch)
    check_platform_keys(program)
    code = located(program.code_folder())
    code_marks = program.load_code(code, fresh=True)
    use_secrets(program.secrets())  # now with those in the code

    config = _configure(program.with_settings(composed), code, code_marks)
    config = _in_its_own_folder(config)
    if launch:
        config = _as_first_launched(config)
    if stored := resuming.find_sweep(config):
        config = _going_on(config, stored, overrides)
    elif space_defaults is not None:
        config = _under_defaults(config, config.program.composed, space_defaults)
    _check_secrets(config, stored)
    _check(config)
    for key in launch.keys() & set(OUTPUT_KEYS):
        os.makedirs(config.program.launch[key], exist_ok=True)  # as Hydra does
    return config


def _in_its_own_folder(config: Config) -> Config:
    """A sweep's own `config.yaml` carries that sweep on. If it has no name, a changed problem starts a new one."""
    if (stored := resuming.sweep_of_space(config.program.composed)) is None:
        return config
    moved = _with_settings(config, resuming.as_its_first_space(config, stored), config.program.launch)
    moved = dataclasses.replace(moved, default_name=stored.folder.root.name)
    first = _as_first_launched(moved) if moved.program.launch else moved
    first = _under_defaults(first, first.program.composed, stored.manifest["default_values"])
    return moved if moved.settings.name or not resuming.differs(stored, first) else config


def _going_on(config: Config, stored: resuming.Stored, overrides: Sequence[Override]) -> Config:
    """The config of a command that carries on a stored sweep: with its defaults, and with its built-in space."""
    composed = config.program.composed
    defaults = stored.manifest["default_values"]
    config = dataclasses.replace(config, default_name=stored.folder.root.name)
    kept = _under_defaults(config, composed, defaults)
    if resuming.differs(stored, kept) and (first := resuming.with_its_built_in_space(composed, stored, overrides)):
        return _under_defaults(config, first, defaults)
    return kept


def _under_defaults(config: Config, composed: Composed, defaults: Mapping[str, Any]) -> Config:
    changed = resuming.under_default_values(config, composed, defaults)
    return config if changed == config.program.composed else _in_same_place(config, changed, config.program.launch)


def _in_same_place(config: Config, composed: Composed, launch: dict[str, Any]) -> Config:
    """A config of other settings or launch values, for the same code and the same folder."""
    other = _with_settings(config, composed, launch)
    place = {"results": config.settings.results, "name": config.settings.name}
    settings = other.settings.model_copy(update={key: value for key, value in place.items() if value})
    return dataclasses.replace(other, settings=settings, default_name=config.default_name)


def _as_first_launched(config: Config) -> Config:
    """The config with the time and directory of the command that started this sweep, if an earlier one did."""
    composed = config.program.composed
    launch = config.program.launch
    results = Location(config.settings.results)
    name = sweep_name(config)
    if not (config.settings.name or (results / name).exists()):  # if it does, it was named after the values themselves
        timeless = _with_settings(config, composed, constant_values(launch))
        stored = resuming.find_sweep(timeless)
        name = stored.folder.root.name if stored else sweep_name(timeless)
    with contextlib.suppress(SettingError):  # a damaged manifest is reported when the folder is opened
        if manifest := SweepFolder(results / name).read_manifest():
            launch = kept_values(launch, manifest["launch"])
    return _in_same_place(dataclasses.replace(config, default_name=name), composed, launch)


@_refusals_redacted()
def with_overrides(config: Config, overrides: Sequence[Override]) -> Config:
    """The same sweep with other limits, ranges or hand-picked trials. Its code, folder and baseline stay."""
    composed = overridden(config.program.composed, overrides)
    # A baseline without a value of its own is the middle of a range, and must not move with it.
    for key, value in config.baseline.items():
        if keys.get(composed.tree, key) is None and config.program.default(key) is keys.MISSING:
            keys.put(composed.tree, key, value)
    other = _with_settings(config, composed, config.program.launch)
    given = {override.key.partition(".")[0] for override in overrides} & {"trials", "budget", "also"}
    settings = config.settings.model_copy(update={name: getattr(other.settings, name) for name in given})
    changed = dataclasses.replace(config, settings=settings, program=other.program, space=other.space)
    _check(changed)
    return changed


def _with_settings(config: Config, composed: Composed, launch: dict[str, Any]) -> Config:
    return _configure(config.program.with_settings(composed, launch), config.code, config.code_marks)


def _configure(program: Program, code: str, code_marks: dict[str, str]) -> Config:
    """Build the space, the baseline and the sweep's settings, for a program whose code is loaded."""
    written = program.composed.tree
    constraints = parse(SweepSettings, {"constraints": program.resolve({}).get("constraints")}).constraints
    space = Space(program.composed.search, constraints, program.kind_of, program.value_of)
    own = own_values(program, space)
    tree = program.resolve(own, paths=True)
    if "also" in written:
        tree["also"] = program.references(own).get("also", tree["also"])  # its values go into the trials' records
    return Config(_settings(program, tree), program, space, space.active(own), code, code_marks)


def _settings(program: Program, tree: dict[str, Any]) -> SweepSettings:
    """The sweep's own settings in a tree, without the sections that only the program knows."""
    own_sections = set(program.sections) - SweepSettings.model_fields.keys()
    values = {key: value for key, value in tree.items() if key not in own_sections}
    if values.get("results") is None:
        values["results"] = os.path.abspath("results")
    if isinstance(values["results"], str):
        values["results"] = Location(values["results"]).uri  # a `file://` URI becomes a path
    return parse(SweepSettings, values)


# The checks


def check_platform_keys(program: Program) -> None:
    """Check the sweep's own settings, before the program's code is loaded. Its secrets are hidden from now on."""
    use_secrets(program.secrets())
    composed = copy.deepcopy(program.composed)
    resuming.take_default_values(composed)
    program.refuse_foreign_keys()
    program.refuse_keys_without_section()
    tree: dict[str, Any] = {}
    for key, value in keys.flatten(composed.tree).items():
        if value == "???":  # Hydra's mark for a value that must be given
            raise SettingError(f"This space needs a value for {key}. Add {key}=... to the command.")
        if key.partition(".")[0] in (*program.sections, "callbacks") and is_redacted(value, key):
            raise SettingError(f"{key} holds {HIDDEN}, which stands for a secret that was not stored. Add {key}=...")
        if "${" not in repr(value):
            keys.put(tree, key, composed.typed.get(key, value) if key in ("name", "results", "code") else value)
    settings = _settings(program, tree)
    for key in composed.search:
        program.kind_of(key)
        section, _, name = key.partition(".")
        if section not in program.searchable or (section == "pruning" and name in FIXED_PRUNING):
            raise SettingError(f"{key} cannot be searched: it belongs to the whole sweep, not to a trial.")
    refuse_idle(settings, "")
    for section in ("folds", "stopping", "tracking", "deploy"):
        refuse_idle(getattr(settings, section), f"{section}.")


def _check(config: Config) -> None:
    """Check what needs the program's code."""
    if broken := config.space.violated(config.baseline):
        raise SettingError(f"The space's own values, which are trial 0, break the constraint {broken!r}.")
    _check_recipes(config)
    _check_paths(config)
    _check_combination(config)
    _check_picks(config)


def _check_secrets(config: Config, stored: resuming.Stored | None) -> None:
    """Refuse a secret that would be stored as it stands. A sweep that already holds it goes on."""
    known_code = stored.manifest["fingerprints"]["code"] if stored else {}
    if not known_code or not known_code.items() <= config.code_marks.items():
        config.program.refuse_saved_secrets()
    for key in config.space.keys:
        given = [values.get(key) for values in (config.baseline, *config.picks)]
        written = [value for value in (*given, *(config.space.choices(key) or ())) if holds_secret(value, key)]
        if written and stored:
            tried = [trial.values.get(key) for trial in stored.folder.read_trials()]
            written = [] if any(value in tried for value in written) else written
        refuse_written_secret(key, written)


def refuse_written_secret(key: str, value: Any) -> None:
    """Refuse a secret that is written out where trials take their values from."""
    if holds_secret(value, key):
        raise SettingError(
            f"{key} has a secret among the values that it searches, and every trial is stored with its values.",
            way_out="Put the secret in the environment, and write '${oc.env:NAME}' in its place.",
        )


def refuse_unsearched(picks: Sequence[Mapping[str, Any]], searched: Sequence[str]) -> None:
    """Refuse a hand-picked trial that sets a key which is not searched."""
    if unsearched := [key for pick in picks for key in pick if key not in searched]:
        hint = nearest(unsearched[0], searched) if searched else ""
        raise SettingError(
            f"also sets {unsearched[0]}, which is not searched.",
            way_out=f"Trials differ only in the searched settings, so give it a range first. {hint}".rstrip(),
        )


def _check_picks(config: Config) -> None:
    """Refuse a hand-picked trial that cannot train. Its values may lie outside their ranges, as the baseline's may."""
    refuse_unsearched(config.settings.also, config.space.keys)
    for pick, values in zip(config.settings.also, config.picks, strict=True):
        named = as_word("also", pick)
        if inactive := [key for key in pick if key not in values]:
            reason = "the `when` of its range does not hold there"
            raise SettingError(f"{named}: {inactive[0]} would have no effect, as {reason}.")
        if broken := config.space.violated(values):
            raise SettingError(f"{named} breaks the constraint {broken!r}.")
        try:
            config.recipe(values)
        except SettingError as error:
            raise SettingError(f"In {named}: {error}") from None


def _check_recipes(config: Config) -> None:
    """Try the baseline and the corners of the space, so that a bad range or an ignored setting is refused now."""
    baseline = config.recipe(config.baseline)
    recipes = [baseline]
    errors = {}
    examples = [values for values in config.space.examples() if not config.space.violated(values)]
    for index, values in enumerate(examples):
        try:
            recipes.append(config.recipe(values))
        except SettingError as error:
            errors[index] = error
    # The sampler skips a combination that the task refuses. But a value that is wrong by itself is the user's mistake.
    for index, refusal in errors.items():
        if refusal.key in examples[index] or len(errors) == len(examples):
            raise SettingError(f"In the search: {refusal}", refusal.key)
    composed = config.program.composed
    for key, need in baseline.idle.items():
        if key not in composed.preset_keys and all(key in recipe.idle for recipe in recipes):
            raise SettingError(idle_message(key, need))
    weights = {repr(recipe.train.get("loss_weights")) for recipe in recipes}
    if len(weights) > 1 and (total := [o.metric for o in config.settings.objective if o.metric.endswith("/loss")]):
        raise SettingError(
            f"train.loss_weights is searched while {total[0]}, their weighted total, ranks the trials, so the smallest "
            "weights would win. Rank on one term or on a score: objective.metric=val/NAME."
        )


def _check_paths(config: Config) -> None:
    """Refuse an input that does not exist. A program's own path may be an output, unless it looks like data."""
    for key, value in config.recipe(config.baseline).flat().items():
        if not config.program.holds_paths(key):
            continue
        for path in filter(None, value if isinstance(value, list) else [value]):
            is_input = str(path).lower().endswith(DATA_SUFFIXES) or key in PATH_KEYS
            if is_input and "://" not in path and not os.path.exists(path):
                raise SettingError(f"{key}={path} does not exist.")


def _check_combination(config: Config) -> None:
    """Refuse each setting that cannot take effect beside the others."""
    settings = config.settings
    pruning = settings.pruning
    # Each of these is false, or says what a setting that cannot take effect would need.
    several = len(settings.objective) > 1 and "one objective, or one of the stopping.rule values in its place"
    joint = config.searches_pruning and "a search without pruning.* keys, whose trials always run to their last level"
    skipped = pruning.checkpoint and "a search, which pruning.checkpoint skips"
    lengths = {"train.epochs", "train.steps"} & set(config.space.keys)
    uneven_folds = settings.folds.count > 1 and lengths and "trials of one length when there are folds"
    asked = config.program.composed.overridden
    is_timed = settings.deploy.on or "latency_ms" in (*config.measured_objectives, *config.space.constrained_costs)
    untimed = not is_timed and "deploy=fastest or deploy=smallest, or latency_ms in a search without pruning.* keys"
    needs = {
        "deploy.batch_size": settings.deploy.given("batch_size") and untimed,
        "stopping.rule": settings.stopping.given("rule") and settings.stopping.rule != "none" and joint,
        "stopping._target_": settings.stopping.scheduler and (several or joint),
        "finalists": settings.given("finalists") and settings.finalists and joint,
        "finalist_seeds": settings.finalist_seeds and joint,
        "max_finalist_seeds": settings.given("max_finalist_seeds") and joint,
        "finalist_margin": settings.given("finalist_margin") and joint,
        "stopping.grace_epochs": settings.stopping.given("grace_epochs") and joint,
        "stopping.factor": settings.stopping.given("factor") and joint,
        "budget.epochs": settings.budget.epochs and (joint or uneven_folds),
        "pruning.controls": pruning.controls and joint,
        "pruning.seeds": pruning.seeds > 1 and joint,
        "pruning.stop_early": pruning.stop_early and joint,
        "folds.count": settings.folds.count > 1 and (joint or skipped),
        "refit": settings.refit and (joint or skipped),
        "pruning.checkpoint": pruning.checkpoint and joint,
        "deploy.structures": "deploy.structures" in asked and pruning.given("preset") and "a command without pruning=",
        "deploy.trial": settings.deploy.trial is not None and skipped,
        "deploy.leaders": settings.deploy.given("leaders") and skipped,
    }
    if skipped:
        for key in asked:
            if key.startswith(("trials", "budget", "also", "sampler", "stopping", "finalist", "max_finalist")):
                needs[key] = skipped
    for key, need in needs.items():
        if need:
            raise SettingError(idle_message(key, str(need)))
    if (costs := config.space.constrained_costs) and (not config.program.holds_model or joint or skipped):
        need = joint or skipped or "a task, whose model the sweep can build before it trains"
        raise SettingError(f"A constraint on {costs[0]} needs {need}. Use it as a second objective instead.")
    if joint and len(pruning.schedule) > 1:
        raise SettingError(
            "A trial has one pruning.schedule. To compare several, search it: pruning.schedule=choice(...)."
        )
    config.program.refuse_unsupported(settings, config.space)
    if settings.gpus and settings.gpus < 1 and settings.workers > 1:
        raise SettingError(f"gpus={settings.gpus} needs workers=1: the ranks of one trial cannot share a GPU.")
