import os
import subprocess
import sys

import psutil
from confluent_kafka.admin import AdminClient

from tests import broker


def test_the_script_prints_a_working_address_and_leaves_nothing_behind(cluster, tmp_path):
    command, env = [sys.executable, broker.__file__], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as script:
        try:
            admin = AdminClient({"bootstrap.servers": script.stdout.readline().strip(), "log_level": 0})
            assert len(admin.list_topics(timeout=60).brokers) == 1
            (java,) = psutil.Process(script.pid).children()
            assert any(tmp_path.iterdir())
        finally:
            script.terminate()
    assert script.returncode == 0 and not java.is_running() and not any(tmp_path.iterdir())
