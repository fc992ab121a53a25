"""The docs' Python examples run, and their references are complete."""

import inspect
import re
import shlex
from pathlib import Path

import pytest

from sb3_polyak import PolicyGradient, TwinPolyakPG
from sb3_polyak.experiments.benchmark import command as benchmark
from sb3_polyak.experiments.paper import command as reproduce
from sb3_polyak.twin_polyak_pg import PAPER_SETTINGS
from tests.tasks import LogRecorder, Signs, override_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# tests/zoo runs that page, with the files that its examples need
WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text("utf-8") and page.name != "zoo.md"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    override_config(monkeypatch, max_timesteps=4000)
    namespace = {"__name__": "example"}
    for example in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(example, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def commands(page, name):
    """The arguments of each of a page's commands. They are too long to run."""
    text = (ROOT / "docs" / page).read_text("utf-8").replace("\\\n", "")
    return [shlex.split(line) for line in re.findall(rf"^sb3-polyak {name}(.*)", text, re.MULTILINE)]


@pytest.mark.filterwarnings("ignore:Lane i is seeded")
def test_the_benchmarks_commands_make_plans():
    parsed = [benchmark._parser().parse_args(words) for words in commands("benchmarks.md", "benchmark")]
    assert parsed and all(benchmark._plan(args).tasks for args in parsed)


def test_the_papers_commands_name_real_experiments():
    parsed = [reproduce._parser().parse_args(words) for words in commands("paper.md", "reproduce")]
    assert parsed and all(set(args.experiments) <= reproduce.all_figures(args.scale).keys() for args in parsed)


def test_the_reference_gives_every_argument_with_its_real_defaults():
    text = (ROOT / "docs" / "arguments.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \| `?(.*?)`? ?\|", text.split("## PolicyGradient")[0], re.MULTILINE)
    parameters = inspect.signature(TwinPolyakPG).parameters
    documented = {name: eval(default) for name, default, _ in rows}
    assert documented == {name: parameters[name].default for name in [*TwinPolyakPG.get_setting_names(), "device"]}
    assert {name: eval(paper) for name, _, paper in rows if paper and name != "policy_kwargs"} == PAPER_SETTINGS
    assert all(f"`{name}`" in text for name in PolicyGradient.get_setting_names())


@pytest.mark.parametrize("algorithm", [TwinPolyakPG, PolicyGradient])
def test_every_logged_value_is_explained(algorithm):
    model = algorithm("MlpPolicy", Signs())
    log = LogRecorder(model)
    model.learn(2500)
    text = (ROOT / "docs" / "monitoring.md").read_text("utf-8")
    assert [key for row in log.records for key in row if key != "step" and f"`{key}`" not in text] == []
