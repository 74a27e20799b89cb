"""Slurm's commands for one hidden partition, with the options and the output of Slurm 22.05.

Usage: python fake_slurm.py STATE_DIRECTORY COMMAND [ARGUMENT ...]. A task's state is a file in that directory, and
`sbatch` starts its tasks unless the file `cancel` is there.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

JOB_ID = "41"
PARTITIONS = {"gpu": ["2-00:00:00 32 gpu:a100:4", "2-00:00:00 8 (null)"], "short": ["30:00 2 (null)"]}
QOS_MAX_MINUTES = 480


def run_sinfo(state: Path, arguments: list[str]) -> None:
    if "--all" in arguments:
        sys.exit("sinfo: error: Conflicting options, -a and -p, specified. Please choose one or the other.")
    for line in PARTITIONS.get(arguments[arguments.index("--partition") + 1], []):
        print(line)


def run_sbatch(state: Path, arguments: list[str]) -> None:
    script = Path(arguments[0]).read_text()
    (state / "script").write_text(script)
    if int(re.search(r"--time=(\d+)\n", script)[1]) > QOS_MAX_MINUTES:
        sys.exit("sbatch: error: QOSMaxWallDurationPerJobLimit")
    array = re.search(r"--array=0-(\d+)", script)
    for task_id in [f"{JOB_ID}_{index}" for index in range(int(array[1]) + 1)] if array else [JOB_ID]:
        if (state / "cancel").exists():
            (state / f"task-{task_id}").write_text("CANCELLED")
            continue
        (state / f"task-{task_id}").write_text("RUNNING")
        with (state / "log").open("a") as log:
            subprocess.Popen([sys.executable, __file__, state, "slurmstepd", task_id], stdout=log, stderr=log)
    print(f"Submitted batch job {JOB_ID}")


def run_slurmstepd(state: Path, arguments: list[str]) -> None:
    (task_id,) = arguments
    variables = {"JOB_ID": JOB_ID, "NTASKS": "1", "JOB_NUM_NODES": "1", "NODEID": "0", "PROCID": "0", "LOCALID": "0"}
    if "_" in task_id:
        variables |= {"ARRAY_JOB_ID": JOB_ID, "ARRAY_TASK_ID": task_id.partition("_")[2]}
    environment = os.environ | {f"SLURM_{name}": value for name, value in variables.items()}
    path = state / f"task-{task_id}"
    while True:
        status = subprocess.call(["bash", state / "script"], env=environment)
        if path.read_text() != "PENDING":
            break
        path.write_text("RUNNING")
    path.write_text("FAILED" if status else "COMPLETED")


def run_srun(state: Path, arguments: list[str]) -> None:
    start = arguments.index("-u") - 1
    os.execv(arguments[start], arguments[start:])


def run_scontrol(state: Path, arguments: list[str]) -> None:
    action, task_id = arguments
    if action != "requeue" or "#SBATCH --requeue" not in (state / "script").read_text():
        sys.exit(f"Requested operation is presently disabled for job {task_id}")
    (state / f"task-{task_id}").write_text("PENDING")
    (state / "requeued").touch()


def run_squeue(state: Path, arguments: list[str]) -> None:
    if not (state / "queried").exists():
        (state / "queried").touch()
        sys.exit("slurm_load_jobs error: Unable to contact slurm controller (connect failure)")
    if "--all" in arguments and "SQUEUE_PARTITION" not in os.environ:
        for path in state.glob("task-*"):
            print(path.name.removeprefix("task-"), path.read_text() or "COMPLETING")


if __name__ == "__main__":
    globals()[f"run_{sys.argv[2]}"](Path(sys.argv[1]), sys.argv[3:])
