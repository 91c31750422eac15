import os
import pathlib
import socket
import subprocess
import sys


def test_two_processes_run_matching_collectives(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    search_path = [str(pathlib.Path(__file__).parent.parent), environment.get("PYTHONPATH")]  # for checks.py
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    worker, logs = pathlib.Path(__file__).with_name("distributed_worker.py"), [tmp_path / "0", tmp_path / "1"]
    processes = []
    try:
        for index, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, worker, str(index), str(port)]
                options = dict(env=environment | {"JAX_PLATFORMS": "cpu"}, stdout=output, stderr=output)
                processes.append(subprocess.Popen(command, **options))
        codes = [process.wait(timeout=120) for process in processes]
    finally:
        for process in processes:
            process.kill()
        print(*(log.read_text() for log in logs), sep="\n")
    assert codes == [0, 0]
    assert all("all agreed" in log.read_text() for log in logs)
