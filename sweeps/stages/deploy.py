"""The deploy stage: hand out the fastest or the smallest file within the tolerance, or the best within a limit.

A candidate is a checkpoint in one precision. What is known so far rules most of them out, and only the rest are
trained, exported and timed.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from sweeps.config.checked import Config
from sweeps.config.recipes import Recipe
from sweeps.errors import SweepError
from sweeps.programs.task.jobs import DeployCheckJob
from sweeps.results.exports import deploy_folder, model_folder
from sweeps.results.folder import readable_record
from sweeps.results.records import CANDIDATE_COLUMNS, Candidate, Deployed, candidate_name
from sweeps.results.retention import NO_LEVELS
from sweeps.results.standings import Standings
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.candidates import CandidateFiles, Checkpoint, File, note_no_onnx
from sweeps.scheduling.dispatch import Dispatcher
from sweeps.scheduling.levels import Levels
from sweeps.scheduling.runs import Runs
from sweeps.scheduling.status import Status
from sweeps.stages.prune import TrialChains, planned_chains
from trainables.csv_text import rows_csv
from trainables.errors import SettingError
from trainables.export.settings import BITS, FULL, MIXED
from trainables.intervals import worst_loss
from trainables.pruning.levels import Chain, Level
from trainables.storage import Location

OWN_SCHEDULE = {"preset": "channels", "structure": "channels", "schedule": "iterative", "rate": 0.3, "sparsity": 0.9}
"""For a command without `pruning=`."""
FOR_BYTES: dict[str, Any] = {"allocation": "global"}
"""Bytes lie in the wide layers, which a global allocation cuts first."""
FOR_SPEED: dict[str, Any] = {"round_to": 8}
"""Time is spent in narrow layers too, and a CPU computes channels in blocks of 8 or 16, so that 5 take as long as 8."""
MOST_SHALLOWER_LEVELS = 5


def uses_own_schedule(config: Config) -> bool:
    """Whether the user has left the pruning to this stage. `pruning=none` asks for none at all."""
    return not config.settings.pruning.given("preset")


def deploy_recipe(config: Config, values: dict[str, Any]) -> Recipe:
    """A trial's recipe, with the pruning that gives its candidates. Controls and further seeds give none."""
    recipe = config.recipe(values)
    if not uses_own_schedule(config):
        return dataclasses.replace(recipe, pruning=recipe.pruning | {"controls": [], "seeds": 1})
    pruning = OWN_SCHEDULE | (FOR_SPEED if config.settings.deploy.needs_speed else FOR_BYTES)
    return dataclasses.replace(recipe, pruning=pruning | {"measure_norms": config.settings.pruning.measure_norms})


def shallower_recipe(recipe: Recipe, share: float, blocks: int) -> Recipe:
    """The recipe with levels that lose whole blocks. The model can lose this many, which are this share of all."""
    rate = min(share / min(blocks, MOST_SHALLOWER_LEVELS), 0.99)
    pruning = {"preset": "layers", "structure": "layers", "schedule": "linear", "rate": max(rate, 0.01)}
    return dataclasses.replace(recipe, pruning=pruning | {"sparsity": share})


class CandidateChains(TrialChains):
    """Chains that end at the first complete level for which `goes_on` is false."""

    goes_on: Callable[[Level], bool]

    def wanted(self, chain: Chain) -> list[Level]:
        levels = super().wanted(chain)
        for index, level in enumerate(levels):
            if self.levels.run(level).complete and not self.goes_on(level):
                return levels[: index + 1]
        return levels


class Deploy:
    """It is made before the search, and then checks that the baseline can be exported."""

    def __init__(
        self,
        config: Config,
        writer: ResultsWriter,
        status: Status,
        dispatcher: Dispatcher,
        standings: Standings,
        runs: Runs,
        levels: Levels,
    ) -> None:
        self._config = config
        self._settings = config.settings.deploy
        self._cost = config.settings.objective[0].cost
        self._writer = writer
        self._status = status
        self._dispatcher = dispatcher
        self._standings = standings
        self._runs = runs
        self._levels = levels
        self._folder = deploy_folder(writer.folder)
        self._fold = config.settings.folds.count - 1
        self._files = CandidateFiles(config, writer, status, dispatcher)
        self._chains: list[CandidateChains] = []
        self._checkpoints: dict[str, Checkpoint] = {}
        """By their levels' keys, the winner's dense model first."""
        self._dropped: set[File] = set()
        """Files whose twins on all rows cannot be handed out."""

        found = self._check()
        self._files.first_form = found["form"]
        self._cuts: dict[str, dict[str, Any]] = {name: cut for name, cut in found["cuts"].items() if not cut["problem"]}
        note_no_onnx(status, "The model", found["no_onnx"])
        if found["cuts"] and not self._cuts:
            status.note(f"deploy prunes nothing. {next(iter(found['cuts'].values()))['problem']}")
        pruning = config.settings.pruning
        if pruning.on and not pruning.changes_shapes and self._settings.needs_speed:
            status.note("Zeros make an exported file smaller, but no faster. pruning=channels and pruning=layers do.")

    def run(self, winner: Trial | None) -> None:
        """Choose among the files of the leading trials. `winner` is None if the user's own checkpoint is pruned."""
        settings = self._settings
        files = self._files
        dense = self._start(self._leaders(winner) if winner else [])
        while True:
            if settings.limits:
                self._search_within_limits()
            else:
                self._train(lambda level: self._is_near(self._level_score(level), dense.score))
            chosen = self._choose(dense)
            shipped = self._on_all_rows(dense, chosen, winner) if self._fold else [dense, chosen]
            if shipped:
                break
            self._dropped.add(chosen)

        files.time(shipped)
        rows = {file: files.row(file) for file in sorted(files.made(), key=self._place)}
        shown = [rows.get(file) or files.row(file) for file in shipped]
        for row, file, validated in zip(shown, shipped, (dense, chosen), strict=True):
            row["score"] = validated.score
            row["test_score"] = files.test_score(file)
        rows[chosen]["chosen"] = shown[1]["chosen"] = True
        best = self._best()
        assert best is not None
        deployed = Deployed(
            goal=settings.aim,
            winner=winner.number if winner else None,
            file="model." + shipped[1].name.rpartition(".")[2],
            batch_size=settings.batch_size,
            threads=settings.threads,
            limits=settings.limits,
            best_score=best.score,
            allowance=0.0 if settings.aim == "best" else settings.allowance(best.score),
            on_all_rows=self._fold > 0,
            chosen=shown[1],
            dense=shown[0],
        )
        deployed |= self._claims(chosen, best)  # type: ignore[typeddict-item]
        if part := shipped[1].record.get("part"):
            deployed["part"] = part
        self._hand_out(shipped[1], deployed, list(rows.values()))
        self._writer.summary["deploy"] = deployed

    # Before the search

    def _check(self) -> dict[str, Any]:
        """Export the untrained baseline and try the stage's own cuts on it, unless an earlier command has."""
        config = self._config
        recipe = deploy_recipe(config, config.baseline)
        tried = {"channels": recipe, "layers": shallower_recipe(recipe, share=0.99, blocks=1)}
        structures = self._settings.structures if uses_own_schedule(config) else ()
        levels = [planned_chains(config, self._writer.manifest, tried[name])[0].levels[-1] for name in structures]
        file = self._folder / "candidates" / "check.json"
        key = [self._levels.dense(recipe).key, list(structures), self._settings.batch_size]
        found = readable_record(file)
        # A model that needed a fallback is tried again, since a library may have been mended.
        if found is None or found["key"] != key or found["no_onnx"]:
            self._status.begin("checking that the model can be exported")
            job = self._files.job(DeployCheckJob, "the export of the baseline", recipe, levels=levels)
            found = self._dispatcher.run(job) | {"key": key}
            file.write_json(found)
        return found

    # Checkpoints

    def _leaders(self, winner: Trial) -> list[Trial]:
        """The winner first. With several objectives, the whole Pareto front leads unless `deploy.leaders` is given."""
        standings = self._standings
        ranking = standings.ranking()
        if (number := self._settings.trial) is not None:
            if named := [trial for trial in ranking if trial.number == number]:
                return named
            complete = ", ".join(str(trial.number) for trial in ranking[:20])
            problem = f"deploy.trial={number} is not a complete trial."
            raise SettingError(problem, "deploy.trial", f"These are, best first: {complete}.")
        count = self._settings.leaders
        if len(standings.objectives) > 1:
            ranking = [standings.trials[number] for number in standings.front()]
            count = count if self._settings.given("leaders") else len(ranking)
        confirmation = self._writer.summary.get("confirmation")
        broken = confirmation["broken"] if confirmation else []
        return [winner, *(trial for trial in ranking if trial is not winner and trial.number not in broken)][:count]

    def _recipes(self, values: dict[str, Any]) -> list[Recipe]:
        """A trial's recipe for each way in which it is pruned."""
        recipe = deploy_recipe(self._config, values)
        if not uses_own_schedule(self._config):
            return [recipe] if self._config.settings.pruning.on else []
        return [
            shallower_recipe(recipe, cut["share"], cut["count"]) if structure == "layers" else recipe
            for structure, cut in self._cuts.items()
        ]

    def _start(self, trials: list[Trial]) -> File:
        """Set up the trials' chains, or those of `pruning.checkpoint`, and return the first one's dense file."""
        config = self._config
        levels = self._levels
        starts: list[tuple[dict[str, Any], int | None, str | None]] = []
        for trial in trials:
            source = None if config.searches_pruning else self._runs.output(trial, self._fold).uri
            starts.append((trial.values, trial.number, source))
        for values, number, source in starts or [(config.baseline, None, config.settings.pruning.checkpoint)]:
            for recipe in (recipes := self._recipes(values)):
                stage = "deploy-layers" if recipe is not recipes[0] else "deploy"
                self._chains.append(CandidateChains(config, self._status, levels, recipe, number, source, stage))
            if not recipes:
                recipe = deploy_recipe(config, values)
                level = levels.dense(recipe, source)
                self._checkpoints[level.key] = Checkpoint(number, recipe, level, str(source))
        self._train(lambda level: False)
        first = next(iter(self._checkpoints.values()), None)
        is_first = (
            first is not None and not first.level.number and first.trial == (trials[0].number if trials else None)
        )
        if first is None or not is_first or (dense := self._files.get(first)) is None:
            raise SweepError("There is nothing to deploy: the dense model could not be exported. The notes say why.")
        return dense

    def _train(self, goes_on: Callable[[Level], bool]) -> None:
        """Train each chain up to its first level for which `goes_on` is false. A user's schedule runs to its end."""
        levels = self._levels
        is_own = uses_own_schedule(self._config)
        for owner in self._chains:
            is_whole = not is_own and owner is self._chains[0]
            owner.goes_on = lambda level, is_whole=is_whole: (  # type: ignore[misc]
                is_whole or (not is_own and level.number > 0) or goes_on(level)
            )
            for level in owner.needed():
                levels.forget_lost_lineage(level)
        if any(levels.is_ready(level) for owner in self._chains for _, level in owner.wanted_levels()):
            self._status.begin("pruning the candidates")
            levels.train(self._chains)
        for owner in self._chains:
            for _, level in owner.wanted_levels():
                if levels.run(level).complete and level.key not in self._checkpoints:
                    self._checkpoints[level.key] = self._checkpoint(owner.trial, owner.recipe, level)

    def _checkpoint(self, trial: int | None, recipe: Recipe, level: Level) -> Checkpoint:
        result = self._levels.run(level).result
        assert result is not None
        metrics = result["metrics"]
        weights = self._levels.weights(level).uri
        return Checkpoint(trial, recipe, level, weights, metrics["sparsity"], result["score"], int(metrics["nonzeros"]))

    def _level_score(self, level: Level) -> float:
        score = self._levels.run(level).score
        assert score is not None
        return score

    def _score(self, checkpoint: Checkpoint) -> float | None:
        """A checkpoint that has not run as a level shows its score only in its file, if it gets one."""
        if checkpoint.score is not None:
            return checkpoint.score
        file = self._files.get(checkpoint)
        return file.score if file else None

    def _place(self, file: File) -> tuple[int, int]:
        """Where a file stands in `candidates.csv`."""
        precisions = list(BITS)
        precision = precisions.index(file.precision) if file.precision in BITS else 0
        return list(self._checkpoints).index(file.checkpoint.level.key), precision

    # What can still be chosen

    def _is_near(self, score: float | None, best_score: float) -> bool:
        """Whether a score is within the tolerance on its face. One that is not gets no more work."""
        if score is None:
            return False
        return self._cost(score) - self._cost(best_score) <= self._settings.allowance(best_score) + 1e-12

    def _is_within(self, file: File, best: File) -> bool:
        """Decide whether a file is within the tolerance of the best one, and not just lucky in the validation rows."""
        if file == best or (loss := self._worst_loss(file, best)) is None:
            return self._is_near(file.score, best.score)
        return loss <= self._settings.allowance(best.score) + 1e-12

    def _may_be_within(self, checkpoint: Checkpoint, best: File) -> bool:
        """Whether a checkpoint is worth more files. If its exact one is outside the tolerance, only luck could help."""
        if not self._is_near(self._score(checkpoint), best.score):
            return False
        full = self._files.if_made(checkpoint, FULL)
        return full is None or checkpoint == best.checkpoint or self._is_within(full, best)

    def _worst_loss(self, file: File, best: File) -> float | None:
        """How much worse than the best a file may be on new rows. None if their noise is unknown, or does not count."""
        ours = file.entry.get("reading")
        theirs = best.entry.get("reading")
        if not (self._writer.manifest["judges_rows"] and ours and theirs and ours["effects"]):
            return None
        return worst_loss([ours], [theirs], self._config.settings.objective[0], len(self._files.made()) - 1)

    def _claims(self, chosen: File, best: File) -> dict[str, Any]:
        """Say how sure the choice is, and how many files only the noise of the rows has kept out."""
        if self._settings.aim == "best" or (loss := self._worst_loss(chosen, best)) is None:
            return {}
        near = [file for file in self._files.made() if self._is_near(file.score, best.score)]
        unsure = sum(not self._is_within(file, best) for file in near)
        return {"worst_loss": 0.0 if chosen == best else loss, "unsure": unsure}

    def _fits(self, file: File) -> bool:
        """Whether a file meets the limits. This times it if need be."""
        return file not in self._dropped and self._excess(file) <= 1

    def _excess(self, file: File) -> float:
        """Return the largest ratio of a file's cost to its limit. One that is too large is not timed for it."""
        settings = self._settings
        excess = file.bytes / settings.max_bytes if settings.max_bytes else 0.0
        if excess <= 1 and settings.max_latency_ms:
            self._files.time([file])
            excess = max(excess, (self._files.latency_ms(file) or 0.0) / settings.max_latency_ms)
        return excess

    def _best(self) -> File | None:
        """The file with the best score among those so far that fit."""
        ranked = sorted(self._files.made(), key=lambda file: (self._cost(file.score), file.bytes))
        return next(filter(self._fits, ranked), None)

    def _within(self) -> list[File]:
        best = self._best()
        return [file for file in self._files.made() if best and self._is_within(file, best) and self._fits(file)]

    def _fewest_bytes(self, checkpoint: Checkpoint, precision: str) -> float:
        """A bound below the size of a file that has not been made: its non-zero weights alone."""
        files = self._files
        if precision in MIXED and files.was_asked(checkpoint, MIXED[precision]):
            plain = files.get(checkpoint, MIXED[precision])
            return plain.bytes if plain else 0
        if precision != FULL and (full := files.if_made(checkpoint, FULL)):
            # A sparse file also holds places, which take a fifth of it at most.
            return 0.8 * full.bytes * BITS[precision] / 32
        dense = files.made()[0]
        unused = max(0, 4 * (dense.checkpoint.nonzeros or 0) - dense.bytes)  # such as a head that only trains
        return max(0, 4 * (checkpoint.nonzeros or 0) - unused) * BITS[precision] / 32

    def _untried(self, is_enough: Callable[[File], bool]) -> list[tuple[Checkpoint, str]]:
        """The candidates without a file that are not known to be too large.

        A mixed precision only follows its plain one, if that fits and its score is not enough.
        """
        files = self._files
        limit = self._settings.max_bytes
        found = []
        for checkpoint, precision in itertools.product(self._checkpoints.values(), self._settings.tried_precisions):
            if files.was_asked(checkpoint, precision) or (limit and self._fewest_bytes(checkpoint, precision) > limit):
                continue
            if precision in MIXED:
                plain = files.if_made(checkpoint, MIXED[precision])
                if plain is None or is_enough(plain) or not self._fits(plain):
                    continue
            found.append((checkpoint, precision))
        return found

    # Choosing

    def _search_within_limits(self) -> None:
        """Make files, and train level after level, for as long as they could beat the best file that fits."""

        def could_lead(score: float | None) -> bool:
            best = self._best()
            return score is not None and (best is None or self._cost(score) < self._cost(best.score))

        def keeps_the_score(file: File) -> bool:
            return self._cost(file.score) <= self._cost(self._score(file.checkpoint) or 0.0)

        def is_hopeful(checkpoint: Checkpoint) -> bool:
            """Every other precision rounds more than w8 does."""
            finest = self._files.if_made(checkpoint, "w8")
            return could_lead(self._score(checkpoint)) and not (finest and self._fits(finest))

        passed: set[str] = set()
        while True:
            while hopeful := [one for one in self._untried(keeps_the_score) if is_hopeful(one[0])]:
                self._files.get(*min(hopeful, key=lambda one: self._cost(self._score(one[0]) or 0.0)))
            known = len(self._checkpoints)
            # Scores are only compared between the rounds, while no slot trains and a file can be timed.
            passed.update(key for key, checkpoint in self._checkpoints.items() if could_lead(checkpoint.score))
            self._train(lambda level: level.key in passed)
            if len(self._checkpoints) == known:
                break
        if (best := self._best()) and self._settings.aim != "best":
            self._train(lambda level: level.key in passed or self._is_near(self._level_score(level), best.score))

    def _choose(self, dense: File) -> File:
        """Make the files that could still meet the goal better, and return the one that meets it best."""
        files = self._files
        aim = self._settings.aim
        scored = [one for one in self._checkpoints.values() if self._score(one) is not None]
        if not self._settings.limits:  # the tolerance counts from its score
            files.get(min(scored, key=lambda one: self._cost(self._score(one) or 0.0)))
        while aim != "best" and (candidate := self._most_promising()):
            files.get(*candidate)
        if (best := self._best()) is None:
            raise self._nothing_fits(scored)
        if aim == "best":
            return best
        within = self._within()
        if aim == "smallest":
            return min(within, key=lambda file: (file.bytes, self._cost(file.score)))
        # The dense file is timed anyway, and a cut to awkward widths can be slower than it.
        rivals = [file for file in within if file is dense or not _is_outrun(file.checkpoint, file.precision, within)]
        files.time([dense, *rivals])
        return min(rivals, key=lambda file: (files.latency_ms(file), self._cost(file.score)))

    def _most_promising(self) -> tuple[Checkpoint, str] | None:
        """The next candidate to make for the goal, or None if none could be chosen over the files so far."""
        if (best := self._best()) is None:
            return None
        within = self._within()
        hopeful = [one for one in self._untried(within.__contains__) if self._may_be_within(one[0], best)]
        if self._settings.aim == "smallest":
            smallest = min(file.bytes for file in within)
            hopeful = [one for one in hopeful if self._fewest_bytes(*one) < smallest]
            return min(hopeful, key=lambda one: self._fewest_bytes(*one), default=None)
        hopeful = [one for one in hopeful if not _is_outrun(*one, within)]
        return max(hopeful, key=lambda one: one[0].level.number, default=None)

    def _nothing_fits(self, checkpoints: Sequence[Checkpoint]) -> SweepError:
        """Say how near the nearest file came. An earlier choice stays."""
        files = self._files
        settings = self._settings
        earlier = self._folder.record()
        kept = f" deploy/{earlier['file']} is still the choice of an earlier command." if earlier else ""
        if self._dropped:
            return SweepError(
                f"There is nothing to deploy: no model that trained on all rows could be exported and fit.{kept}"
            )
        plain = [one for one in settings.tried_precisions if one not in MIXED]
        for candidate in sorted(itertools.product(checkpoints, plain), key=lambda one: self._fewest_bytes(*one)):
            if settings.max_bytes and self._fewest_bytes(*candidate) < min(file.bytes for file in files.made()):
                files.get(*candidate)
        nearest = min(
            files.made(), key=lambda file: (file.bytes > (settings.max_bytes or file.bytes), self._excess(file))
        )
        latency_ms = files.latency_ms(nearest)
        costs = f"{nearest.bytes:,} bytes" + (f" and {latency_ms:.3g} ms" if latency_ms else "")
        limits = " and ".join(f"deploy.{name}={limit:.12g}" for name, limit in settings.limits.items())
        return SweepError(
            f"No file fits {limits}. The nearest is {candidate_name(files.row(nearest))}, with {costs}, which is "
            f"{self._excess(nearest):.3g}x the limit, and {self._config.settings.objective[0].metric} "
            f"{nearest.score:.5g}. It is deploy/{nearest.path}. Raise the limit, or prune further with pruning=.{kept}"
        )

    # Handing out

    def _on_all_rows(self, dense: File, chosen: File, winner: Trial | None) -> list[File] | None:
        """The twins of the dense and the chosen file, or None if the latter cannot stand in for the choice."""
        dense_twin = self._files.get(self._twin(dense.checkpoint, winner))
        checkpoint = self._twin(chosen.checkpoint, winner)
        full_twin = self._files.get(checkpoint)
        full = self._files.get(chosen.checkpoint)
        twin = full_twin if chosen is full else self._files.get(checkpoint, chosen.precision)
        if not (dense_twin and full_twin and full and twin and self._fits(twin)):
            return None
        # The twin has trained on the validation rows, but they still show what quantising costs it.
        loses_more = self._cost(twin.score - full_twin.score) - self._cost(chosen.score - full.score)
        return [dense_twin, twin] if loses_more <= self._settings.allowance(full.score) + 1e-12 else None

    def _twin(self, checkpoint: Checkpoint, winner: Trial | None) -> Checkpoint:
        """The same checkpoint, trained on all rows as `best/` was."""
        assert checkpoint.trial is not None
        trial = self._writer.trials[checkpoint.trial]
        best = model_folder(self._writer.folder, "best")
        source = (best / "model.safetensors" if trial is winner else self._runs.on_all_rows(trial)).uri
        if not self._chains:
            level = dataclasses.replace(checkpoint.level, fold=None)
            return dataclasses.replace(checkpoint, level=level, weights=source)
        level = self._levels.on_all_rows(checkpoint.level, source)
        self._levels.ensure(level, checkpoint.recipe, NO_LEVELS)
        return self._checkpoint(checkpoint.trial, checkpoint.recipe, level)

    def _hand_out(self, file: File, deployed: Deployed, rows: list[Candidate]) -> None:
        def build(building: Location) -> dict[str, Any]:
            for name in file.parts:
                (file.folder / name).copy_file_to(building / name.replace(file.name, deployed["file"]))
            cells = ([row.get(column) for column in CANDIDATE_COLUMNS] for row in rows)
            (building / "candidates.csv").write(rows_csv(CANDIDATE_COLUMNS, cells))
            facts = {"data_fields": file.record["data_fields"], "processor": self._files.processor}
            return {**deployed, "candidates": rows, **facts}

        self._folder.replace(build, self._status.note)


def _is_outrun(checkpoint: Checkpoint, precision: str, within: Sequence[File]) -> bool:
    """Whether a file that is good enough has lost more of the same model, in the same precision or its plain one."""
    alike = (precision, MIXED.get(precision))
    return any(file.precision in alike and file.checkpoint.is_cut_from(checkpoint) for file in within)
