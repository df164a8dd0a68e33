"""The package runs outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# No `__main__` guard, as in a notebook.
SCRIPT = """
import sys, moesaic
assert moesaic.__file__.startswith(sys.argv[2]), moesaic.__file__
with moesaic.LLM(sys.argv[1], device="cpu") as llm:
    print(len(llm.generate("Hi", moesaic.SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids))
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def package_files(root):
    return {p.relative_to(root) for p in (root / "moesaic").rglob("*") if p.is_file() and p.suffix != ".pyc"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_generates(source, model, tmp_path):
    pytest.importorskip("build")
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "moesaic", project / "moesaic", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, project)
        [requirement] = tmp_path.glob("*.whl")
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            run("git", *step.split(), cwd=project)
        requirement = f"git+file://{project}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)

    assert package_files(site) == package_files(project)
    outside = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    (tmp_path / "script.py").write_text(SCRIPT)
    assert run(sys.executable, "script.py", model, site, **outside) == "3\n"
    assert "--attn-dp-size" in run(site / "bin" / "moesaic", "serve", "--help", **outside)
