import subprocess
import sys

import pytest

from midstride import BadInput
from midstride.actors.nets.compiled import kernel

HEAD = "from midstride.actors.nets.compiled import inner, kernel\n"
CALLER = HEAD + "from midstride.callee import number\n@kernel\ndef caller():\n    return number()\n"
MAIN = """
import sys, midstride
midstride.__path__.append(sys.argv[1])
from midstride.caller import caller
print(caller(), len(caller.stats.cache_hits))
"""


def test_the_cache_is_used_until_a_callee_in_another_file_changes(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    printed = []
    for number in (1, 1, 22):
        (tmp_path / "callee.py").write_text(f"{HEAD}@inner\ndef number():\n    return {number}\n")
        printed.append(subprocess.check_output([sys.executable, "-c", MAIN, tmp_path], text=True).strip())
    assert printed == ["1 0", "1 1", "22 0"]


def test_with_nowhere_to_keep_kernels_it_says_what_to_set():
    def nothing():
        pass

    nothing.__code__ = nothing.__code__.replace(co_filename="/nowhere/at/all.py")
    with pytest.raises(BadInput, match="NUMBA_CACHE_DIR"):
        kernel(nothing)
