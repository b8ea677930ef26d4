import os
import subprocess
import sys

PROGRAM = """
import banditstream.worker.service, banditstream.sidecar, banditstream.offline.logs.r6_parser, numba
from banditstream.formats import text

kernels = [each for each in vars(text).values() if isinstance(each, numba.core.dispatcher.Dispatcher)]
print({kernel.stats.cache_path is None for kernel in kernels})
"""


def test_the_package_loads_where_numba_finds_no_folder_for_its_cache():
    # Root can write anywhere, so numba is left only the place that NUMBA_CACHE_DIR would name.
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    printed = [
        subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | extra, text=True)
        for extra in (nowhere, {})
    ]
    assert printed == ["{True}\n", "{False}\n"]
