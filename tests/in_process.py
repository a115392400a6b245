"""Run the pipeline's jobs in this process, which is faster than Snakemake."""

from support import QUICK

from rebatch.pipeline import jobs
from rebatch.pipeline.session import Run
from rebatch.pipeline.summary import gather


def planned(checkpoints, **config):
    return Run(QUICK | {"checkpoints": checkpoints} | config, is_controller=True)


def execute(checkpoints, **config):
    """Returns the models that had work to do, and the results by name."""
    run, worked = planned(checkpoints, **config), set()
    run.start()
    run.release()
    for task in run.plan.models:
        for stage in (stage for stage in task.stages if not task.record(stage).exists()):
            worked.add(task.found.name)
            task.folder(stage).mkdir(exist_ok=True)
            try:
                jobs.run_stage(stage, task.record(stage), threads=1)
            except SystemExit:
                break
    return worked, {model.name: model for model in gather(run.plan).models}


def published(tmp_path):
    return sorted(path.name for path in tmp_path.glob("results/[!.]*/*"))
