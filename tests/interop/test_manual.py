"""The manual's commands run, on small models under the names of large ones, and its links lead
somewhere. A command is a line of an `sh` block that starts with `requant`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.program import REQUANT, output_of, requant
from families import FAMILIES, MIXTURES, new_model, write_fp8_twins
from four_bit_releases import write_four_bit
from hub_server import Hub

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "README.zh-CN.md", *sorted(ROOT.glob("docs/*.md"))]
STAND_INS = {
    "QwQ-32B": FAMILIES["qwen2"],
    "Qwen2.5-32B": FAMILIES["qwen2"],
    "ERNIE-4.5-21B-A3B-PT": MIXTURES["ernie"],
    "DeepSeek-R1": MIXTURES["deepseek-r1"],
}
TEXTS = ["my.jsonl", "prompts.jsonl", "boolq.jsonl"]
FLAG = r"(?<![\w-])--[a-z][\w-]+"


def commands_in(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [line.split(" #")[0].strip() for line in lines if line.startswith("requant ")]


def links_in(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def write_stand_in(folder, variant):
    """With a token for each byte."""
    variant = variant.changed(vocab_size=256)
    new_model(variant).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(variant.config()))
    if variant.model_type == "deepseek_v3":
        fp8, _ = write_fp8_twins(folder, folder.parent)
        shutil.rmtree(folder)
        fp8.rename(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("downloads")
    for name, variant in STAND_INS.items():
        write_stand_in(folder / name, variant)
    for name in "Kimi-K2.5", "DeepSeek-V4-Flash":
        twin = tmp_path_factory.mktemp("twin")
        write_four_bit(folder / name, twin, name.lower().removesuffix("-flash"))
    lines = Path(__file__).with_name("held_out.txt").read_text().splitlines()
    for name in TEXTS:
        (folder / name).write_text("\n".join(json.dumps({"text": line}) for line in lines))
    return folder


@pytest.fixture(scope="module")
def hub(downloads):
    files = {path.name: path.read_bytes() for path in (downloads / "QwQ-32B").iterdir()}
    served = Hub(files, "Qwen/QwQ-32B")
    yield served
    served.close()


def name_of(page):
    return page.name


# The Chinese README is shown to have the English one's commands.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_in(page) and page != PAGES[1]], ids=name_of
)
def test_commands_succeed_in_order(page, downloads, hub, tmp_path):
    shutil.copytree(downloads, tmp_path, dirs_exist_ok=True)
    path = f"{REQUANT.resolve().parent}:{os.environ['PATH']}"
    environment = {"PATH": path, "HF_ENDPOINT": hub.url, "TMPDIR": str(tmp_path)}

    for command in commands_in(page):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


def test_both_readmes_say_the_same():
    english, chinese = PAGES[:2]

    assert commands_in(english)
    assert commands_in(chinese) == commands_in(english)
    assert links_in(chinese)[1:] == links_in(english)[1:]  # The first leads to the other.
    assert {f"docs/{page.name}" for page in PAGES[2:]} <= set(links_in(english))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for link in links_in(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link


def test_every_flag_is_in_the_reference():
    def flags_in(text):
        return set(re.findall(FLAG, text))

    commands = re.findall(r"^  (\w+) +[A-Z]{3}", output_of([REQUANT, "--help"]), re.MULTILINE)
    helps = "".join(output_of([REQUANT, command, "--help"]) for command in commands)
    translated = flags_in((ROOT / "src/cli/scripts.c").read_text())

    assert flags_in(helps) == flags_in((ROOT / "docs/commands.md").read_text())
    assert translated <= flags_in((ROOT / "docs/scripts.md").read_text())


def names_of(flag):
    """The refusal of a bad name lists the program's own."""
    done = subprocess.run([REQUANT, "quantize", flag, "????????"], capture_output=True, text=True)
    return done.stderr.rpartition(" of ")[2].strip().split(", ")


def table_under(page, heading):
    text = (ROOT / page).read_text().partition(heading)[2]
    rows = re.search(r"^\|---.*\n((?:\|.*\n)+)", text, re.MULTILINE)[1].splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def test_the_schemes_are_the_programs():
    listed = re.search(r"--scheme ([\w|-]+)\]", (ROOT / "docs/commands.md").read_text())[1]

    assert listed.split("|") == names_of("--scheme")


def test_the_devices_and_their_memory_are_the_programs(downloads):
    stated = {}
    for names, sizes, _ in table_under("docs/devices.md", "## Memory")[:-1]:
        groups = re.sub(r" \(.*?\)", "", names).split("; ")
        for group, size in zip(groups, sizes.split("; "), strict=True):
            stated |= dict.fromkeys(group.split(", "), float(size))

    assert sorted(stated) == sorted(names_of("--device"))
    for name, size in stated.items():
        result = requant("fit", downloads / "QwQ-32B" / "config.json", "--device", name)
        assert result["device_bytes"] / 2**30 == pytest.approx(size, abs=0.01), name


def test_the_families_are_those_of_the_code():
    source = (ROOT / "src/model/families.c").read_text()
    plain, _, rest = source.partition("families[] = {")[2].partition("multimodals[] = {")
    rows, wrappers = (
        dict(re.findall(r'^    \{ "(\w+)"(.*?) \},$(?=\n(?:    [{/]|\}))', text, re.M | re.S))
        for text in (plain, rest)
    )
    is_run = {name: "is_not_run" not in row for name, row in rows.items()}
    for name, row in wrappers.items():
        inner = re.match(r', "(\w+)"', row)
        is_run[name] = is_run[inner[1]] if inner else True
    stated = {
        name: heading == "# Families"
        for heading in ("# Families", "These families cannot be run")
        for row in table_under("docs/families.md", heading)
        for name in re.findall(r"`(\w+)`", row[1])
    }

    assert stated.items() <= is_run.items()
    assert {name.removesuffix("_text") for name in is_run} <= stated.keys()
