"""Run the pipeline's jobs in this process, which is faster than Snakemake."""

import contextlib

from support import QUICK, trust

from rebatch.pipeline import preloading
from rebatch.pipeline.nodes import Site
from rebatch.pipeline.session import Run
from rebatch.pipeline.summary import gather
from rebatch.pipeline.tasks import ModelTask

HERE = Site(cores=1)


def planned(checkpoints, site=HERE, wait=None, **config):
    return Run(QUICK | {"checkpoints": checkpoints} | config, site, wait)


class Execution:
    """One run. `jobs` holds the model's name, or the label of other work, and rule of each job."""

    def __init__(self, checkpoints, site=HERE, **config):
        self.run, self.jobs, self._failed = planned(checkpoints, site, self._make, **config), [], []
        self.run.start()
        self.run.release()
        for task in (*self.run.plan.models, *self.run.plan.tasks):
            with contextlib.suppress(SystemExit):
                self._make(task, task.stages[-1])
        self.summary = gather(self.run.plan)
        self.models = {model.name: model for model in self.summary.models}
        trust(self.run.plan.outdir)

    def _make(self, task, stage):
        if (task.key, stage) in self._failed:
            raise SystemExit
        if task.record(stage).exists() or (rule := self.run.roles.rule(task, stage)) is None:
            return
        for place in self.run.needed(task, stage, rule):
            self._make(*place)
        if rule == "drift" or stage in ("tune", "benchmark"):
            self.run.roles.roster(task)
        self.jobs.append((task.found.name if isinstance(task, ModelTask) else task.label, rule))
        task.folder(stage).mkdir(exist_ok=True)
        self._failed.append((task.key, stage))
        log, record = task.log(stage, rule), task.record(stage, rule)
        if preloading.status_of("rebatch.pipeline.jobs:run_stage", log, record, 1):
            raise SystemExit
        self._failed.pop()

    def ran(self, *rules):
        return [job for job in self.jobs if job[1] in rules]


def execute(checkpoints, **config):
    """Returns the models that had work to do, and the results by name."""
    done = Execution(checkpoints, **config)
    return {name for name, _ in done.jobs if name in done.models}, done.models


def published(tmp_path):
    return sorted(path.name for path in tmp_path.glob("results/[!.]*/*"))
