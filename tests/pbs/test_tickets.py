from contextlib import ExitStack

from snakemake_executor_plugin_pbs import tickets


def test_a_live_controller_keeps_its_jobs(tmp_path):
    (folder := tmp_path / "run").mkdir()
    ticket = tickets.Ticket(folder / "verify-1", "work", ["out"], "7.head")
    ticket.save()
    (folder / "damaged.json").write_text("{")
    with ExitStack() as second:
        with ExitStack() as first:
            assert tickets.claim(folder, first)
            assert list(tickets.abandoned(tmp_path, second)) == []
        assert list(tickets.abandoned(tmp_path, second)) == [ticket]
