import subprocess
import sys

HEAD = "from octl.native.jit import inlined, jit\n"


def test_a_change_to_an_inlined_file_is_compiled(tmp_path):
    (tmp_path / "main.py").write_text(
        f"{HEAD}from rule import rule\n@jit\ndef loop():\n    return rule()\nprint(loop())\n"
    )
    for answer in (1, 22):
        (tmp_path / "rule.py").write_text(f"{HEAD}@inlined\ndef rule():\n    return {answer}\n")
        assert int(subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path)) == answer
