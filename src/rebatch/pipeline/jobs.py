"""Run one stage as a job: its threads, its log, and what each kind of failure leaves behind.

A fault of the model is a result. The job succeeds with a record that says so, and later stages
pass the record on. A fault of the machine fails the job, so that the next run tries again.
"""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import threadpoolctl

from rebatch import host
from rebatch.errors import RebatchError, SurroundingsError
from rebatch.pipeline import blame, publishing, series, tasks, timings, versioning
from rebatch.pipeline.plan import Plan
from rebatch.pipeline.summary import gather
from rebatch.pipeline.tasks import EntryTask, InTurnTask, ModelTask, Task
from rebatch.results import ChainResult, Job, ModelResult

_log = logging.getLogger("rebatch")


def run_stage(output: str | Path, threads: int | str) -> None:
    """`output` is the record to write, which is named after its rule. Its task is described in the
    folder above."""
    rule = Path(output).stem
    task = tasks.read_task(Path(output).parent.parent)
    stage = task.stage_of(rule)
    if task.versions.get(stage) != Path(output).parent.name:
        raise SystemExit(
            "This job belongs to an earlier run, whose checkpoint or settings have changed."
        )
    if isinstance(task, ModelTask):
        task.settings = versioning.settings_for(stage, task)
    task.settings = task.settings.model_copy(update={"threads": host.usable_threads(int(threads))})
    with _logged(task.log(stage, rule)):
        if isinstance(task, EntryTask):
            tasks.write(series.identify(task), task.record(stage))
            return
        if isinstance(task, ModelTask):
            result: ModelResult | ChainResult = _run_for_model(rule, task)
        else:
            result = _run_in_turn(rule, task)
        if rule in tasks.REUSING and result.status == "pass" and result.cause is None:
            timings.save(task, stage, result)
        tasks.write(result, task.record(stage, rule))


def run_report(marker: str | Path) -> None:
    """The last job. Snakemake deletes a failed job's outputs, so the report of a run that failed
    is written by the Snakefile's `onerror` instead."""
    from rebatch.report.write import write_reports  # the other jobs need no matplotlib

    plan = Plan.model_validate_json(Path(marker).with_name("plan.json").read_bytes())
    summary = gather(plan)
    if not summary.passed:
        raise SystemExit("Not every model passed.")
    try:
        write_reports(summary, plan.outdir)
    except SurroundingsError as error:
        raise SystemExit(str(error)) from None
    Path(marker).touch()


def _run_for_model(rule: str, task: ModelTask) -> ModelResult:
    before = task.stage_before(task.stage_of(rule))
    result = (
        ModelResult.model_validate_json(task.record(before).read_bytes())
        if before
        else task.empty_result()
    )
    if result.status == "pass":
        if rule not in (*tasks.ON_SUBMIT_HOST, "drift"):
            result.threads = task.settings.granted_threads
        _run_and_record(rule, task, result, lambda: _work(rule, task, result))
    if result.status != "pass":
        publishing.withdraw(task, result.source)
        result.published = None
    elif task.stage_of(rule) == "benchmark":
        publishing.drop_last_good(task)
    return result


def _work(rule: str, task: ModelTask, result: ModelResult) -> None:
    with blame.on_replaced_files(task.bases[task.stage_of(rule)].files, result.source):
        if rule == "publish":
            publishing.publish(task, result)
        else:
            with _computing(task) as stages:
                stages.STAGES[rule](task, result)


def _run_in_turn(rule: str, task: InTurnTask) -> ChainResult:
    members = series.members_in_turn(task)
    result = ChainResult(checkpoint=task.checkpoint, models=[m.found.name for m in members])

    def work() -> None:
        with _computing(task) as stages:
            stages.time_in_turn(task, members, result, reuses=rule != tasks.IN_TURN)

    _run_and_record(rule, task, result, work)
    return result


@contextlib.contextmanager
def _computing(task: Task) -> Iterator[ModuleType]:
    """A job that only copies a file, or passes a failure on, does without importing onnx."""
    from rebatch.pipeline import stages

    with threadpoolctl.threadpool_limits(task.settings.granted_threads):
        yield stages


def _run_and_record(
    stage: str, task: Task, result: ModelResult | ChainResult, work: Callable[[], None]
) -> None:
    job = Job(
        stage=stage,
        host=host.name(),
        cpu_model=host.cpu_model(),
        job_id=host.job_id(),
        cpus_granted=len(host.granted_cpus()),
        threads=task.settings.granted_threads,
        providers=task.settings.providers,
        versions=versioning.versions(task.settings) | {"python": platform.python_version()},
    )
    _log.info("%s on %s, with %d threads", stage, job.host, job.threads)
    started = time.perf_counter()
    try:
        with blame.on_the_machine():
            work()
    except SurroundingsError:
        raise
    except RebatchError as error:
        result.status, result.cause = "fail" if error.exit_status == 1 else "error", str(error)
        _log.info("%s: %s", result.status, error)
    job.seconds = time.perf_counter() - started
    result.jobs.append(job)


@contextlib.contextmanager
def _logged(path: Path) -> Iterator[None]:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        _log.addHandler(handler)
        _log.setLevel(logging.INFO)
        faulthandler.enable(file)
        try:
            yield
        except Exception as error:
            _log.exception("The job failed.")
            kind = "" if isinstance(error, RebatchError) else f"{type(error).__name__}: "
            raise SystemExit(f"{kind}{error}") from None
        finally:
            faulthandler.disable()
            _log.removeHandler(handler)
