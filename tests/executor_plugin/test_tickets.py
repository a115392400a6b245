from contextlib import ExitStack

from snakemake_executor_plugin_pbs import tickets


def test_jobs_count_as_abandoned_only_after_their_controller_has_ended(tmp_path):
    (folder := tmp_path / "run").mkdir()
    ticket = tickets.Ticket(folder / "verify-1", "work", ["out"], "7.head")
    ticket.save()
    (folder / "damaged.json").write_text("{")
    with ExitStack() as second:
        with ExitStack() as first:
            assert tickets.claim(folder, first)
            assert list(tickets.abandoned(tmp_path, second)) == []
        assert list(tickets.abandoned(tmp_path, second)) == [ticket]
