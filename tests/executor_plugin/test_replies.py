import sys

import pytest

from snakemake_executor_plugin_pbs import commands, replies
from snakemake_executor_plugin_pbs.replies import Reply

OPENPBS = """\
Job Id: 12.head.example.org
    job_state = Q
    Resource_List.select = 1:ncpus=800
    comment = Can Never Run: Insufficient amount of resource: ncpus (R: 800 A:
\t 8 T: 8)
    Variable_List = A=1,
\tjob_state = R

Job Id: 13.head.example.org
    job_state = R

"""
TORQUE = "Job Id: 7.head\n    job_state = C\n    exit_status = 271\n"
SLURM = "Job Id:\t5\n\tJob_Name = a\n\tjob_state = C\n\nJob Id:\t6\n\tjob_state = R\n\n"
CANNOT_CONNECT = "qsub: cannot connect to server head (errno=15010)"
BAD_HOST = "Access from host not allowed, or unknown host"
NEVER = "Can Never Run: Insufficient amount of resource: ncpus (R: 800 A: 8 T: 8)"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        (
            OPENPBS,
            {
                "12": {
                    "job_state": "Q",
                    "Resource_List.select": "1:ncpus=800",
                    "comment": NEVER,
                    "Variable_List": "A=1,job_state = R",
                },
                "13": {"job_state": "R"},
            },
        ),
        (f"Maintenance on Monday\n{TORQUE}", {"7": {"job_state": "C", "exit_status": "271"}}),
        (SLURM, {"5": {"Job_Name": "a", "job_state": "C"}, "6": {"job_state": "R"}}),
    ],
)
def test_parse_qstat(text, expected):
    assert replies.parse_qstat(text) == expected


@pytest.mark.parametrize(
    ("job", "ended", "stuck"),
    [
        ({"job_state": "Q", "comment": NEVER}, False, NEVER),
        ({"job_state": "Q", "comment": "Not Running: Insufficient amount"}, False, None),
        ({"job_state": "R", "comment": NEVER}, False, None),
        ({"job_state": "E"}, False, None),
        ({"job_state": "?"}, False, None),
        ({"job_state": "C"}, True, None),
        ({"job_state": "F"}, True, None),
        ({"job_state": "M", "substate": "94"}, False, None),
        ({"job_state": "M", "substate": "92"}, True, None),
    ],
)
def test_states(job, ended, stuck):
    assert (replies.has_ended(job), replies.why_stuck(job)) == (ended, stuck)


@pytest.mark.parametrize(
    ("job", "output", "expected"),
    [
        ({"Exit_status": "-29"}, "", "it exceeded its walltime"),
        ({"Exit_status": "-27", "Resource_List.mem": "2gb"}, "", "it exceeded its memory of 2gb"),
        ({"exit_status": "-10"}, "", "it exceeded its memory"),
        ({"job_state": "C", "Exit_status": "-11"}, "", "it exceeded its walltime"),
        ({"job_state": "F", "Exit_status": "-10"}, "", "its exit status is -10"),
        ({"Exit_status": "1"}, "Cgroup memory limit exceeded: 1gb", None),
        ({"exit_status": "271"}, "", "its exit status is 271"),
        ({}, "=>> PBS: job killed: walltime 70\n", "PBS: job killed: walltime 70"),
        ({}, "error: *** JOB 5 ON a CANCELLED AT 1 ***\n", "JOB 5 ON a CANCELLED AT 1"),
        ({"Exit_status": "1"}, "Traceback", None),
        ({}, "", None),
    ],
)
def test_why_killed(job, output, expected):
    assert replies.why_killed(job, output) == expected


@pytest.mark.parametrize(
    ("reply", "job_id", "waits"),
    [
        (Reply(0, "12.head\n"), "12.head", False),
        (Reply(0, "12 hours are left\n34\nThank you\n"), "34", False),
        (Reply(0, "Thank you\n"), None, False),
        (Reply(38), None, True),
        (Reply(39), None, True),
        (Reply(162), None, True),
        (Reply(183), None, True),
        (Reply(212), None, True),
        (Reply(1, "", "qsub: Premature end of message"), None, True),
        (Reply(1, "", "qsub: submit error (Time out)"), None, True),
        (Reply(1, "", "qsub: Maximum number of jobs already in queue"), None, True),
        (Reply(1, "Unable to contact slurm controller"), None, True),
        (Reply(162, "", CANNOT_CONNECT), None, True),
        (Reply(162, "", f"{CANNOT_CONNECT} {BAD_HOST}"), None, False),
        (Reply(162, "", f"qsub: submit error ({BAD_HOST}: 10.0.0.1)"), None, False),
        (Reply(162, "", "qsub: submit error (request not authorized from host a)"), None, False),
        (Reply(183, "", "qsub: submit error (No support for requested service)"), None, False),
        (Reply(184, "", "qsub: submit error (Batch protocol error)"), None, True),
        (Reply(185, "", "qsub: submit error (Batch protocol error)"), None, True),
        (Reply(184, "", "qsub: Bad attribute list structure"), None, False),
        (Reply(39, "", "qsub: submit error (Error reading file)"), None, False),
        (Reply(170, "", "qsub: Unknown queue"), None, False),
        (Reply(188, "12\n", "qsub: Job violates queue and/or server resource limits"), None, False),
        (Reply(2, "", "qsub: illegal -N value"), None, False),
    ],
)
def test_qsub_replies(reply, job_id, waits):
    assert replies.submitted_id(reply) == job_id
    assert (reply.server_down or reply.queue_full) == waits


@pytest.mark.parametrize(
    ("reply", "trusted"),
    [
        (Reply(0), True),
        (Reply(35), True),
        (Reply(153), True),
        (Reply(153, "", "qstat: cannot connect to server"), False),
        (Reply(255), False),
        (Reply(1), False),
        (Reply(replies.TIMED_OUT), False),
    ],
)
def test_only_a_full_listing_shows_that_a_job_is_gone(reply, trusted):
    assert reply.lists_all_jobs == trusted


@pytest.mark.parametrize(
    ("version", "groups"),
    [
        (Reply(0, "pbs_version = 23.06.06\n"), True),
        (Reply(0, "pbs_version = 2022.1.3.20230614134139\n"), True),
        (Reply(0, "pbs_version = PBSPro_13.1.0.160576\n"), False),
        (Reply(0, "", "Version: 6.1.3\nCommit: 0\n"), False),
        (Reply(2, "", "Unknown option: version\n"), False),
    ],
)
def test_only_pbs_is_asked_to_group_jobs(version, groups):
    assert replies.groups_jobs(version) == groups


def test_a_command_that_hangs_is_an_outage():
    reply = commands.run([sys.executable, "-c", "import signal; signal.pause()"], timeout=0.1)
    assert reply.server_down and "no answer in 0.1 s" in reply.message


def test_a_missing_command_is_named(tmp_path):
    reply = commands.run([str(tmp_path / "qsub")], timeout=60)
    assert not reply.server_down and "qsub: No such file" in reply.message
