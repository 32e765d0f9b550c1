"""`magellax compile`: the counts on a program small enough to work out by hand, and real compiles for an H100."""

import json
import os
import subprocess

import pytest

from magellax.experiments.bench.accelerator import OFFLINE_MODEL
from magellax.experiments.bench.grpo import QWEN3_06B
from magellax.experiments.cli import main
from magellax.experiments.cli.train_flags import parse_compile, parse_train
from magellax.experiments.compile import targets
from magellax.experiments.compile.hlo import parse_program
from magellax.experiments.compile.roofline import outer_loop_events, total_seconds
from magellax.experiments.compile.targets import Rates
from magellax.experiments.presets import PRESETS
from magellax.models.device import TURNS
from tests.models.pretrained.fixtures import TINY_LLAMA

PROGRAM = """
HloModule example

%product (a: bf16[64,32], stack: bf16[4,32,16]) -> bf16[64,16] {
  %a = bf16[64,32]{1,0} parameter(0)
  %stack = bf16[4,32,16]{2,1,0} parameter(1)
  %layer = bf16[1,32,16]{2,1,0} slice(%stack), slice={[1:2], [0:32], [0:16]}
  %b = bf16[32,16]{1,0} bitcast(%layer)
  ROOT %y = bf16[64,16]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%store (table: f32[1000], row: f32[10], at: s32[]) -> f32[1000] {
  %table = f32[1000]{0} parameter(0)
  %row = f32[10]{0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %new = f32[1000]{0} dynamic-update-slice(%table, %row, %at)
}

%layer_body (p: bf16[64,32]) -> bf16[64,16] {
  %p = bf16[64,32]{1,0} parameter(0)
  %w = bf16[4,32,16]{2,1,0} constant({...})
  ROOT %f = bf16[64,16]{1,0} fusion(%p, %w), kind=kCustom, calls=%product
}

%test (p.1: s32[]) -> pred[] {
  %p.1 = s32[] parameter(0)
  ROOT %more = pred[] compare(%p.1, %p.1), direction=LT
}

%nothing (p.2: f32[1000]) -> f32[1000] {
  ROOT %p.2 = f32[1000]{0} parameter(0)
}

%rarely (p.3: f32[1000]) -> f32[1000] {
  %p.3 = f32[1000]{0} parameter(0)
  %again = f32[1000]{0} while(%p.3), condition=%test, body=%nothing
  ROOT %twice = f32[1000]{0} add(%p.3, %p.3)
}

%step (s: f32[1000]) -> f32[1000] {
  %s = f32[1000]{0} parameter(0)
  %layers = f32[1000]{0} while(%s), condition=%test, body=%layer_body, backend_config={"known_trip_count":{"n":"3"}}
  %stored = f32[1000]{0} fusion(%s, %s, %s), kind=kLoop, calls=%store
  ROOT %c = f32[1000]{0} conditional(%s, %s, %s), branch_computations={%nothing, %rarely}, metadata={op_name="rare"}
}

ENTRY %main (state: f32[1000]) -> f32[1000] {
  %state = f32[1000]{0} parameter(0)
  %outside = f32[1000]{0} copy(%state)
  ROOT %loop = f32[1000]{0} while(%outside), condition=%test, body=%step
}
"""


def test_the_counts_equal_those_worked_out_by_hand():
    rates = Rates(bfloat16_flops=1, float32_flops=1e9, bytes=1, kernel_seconds=100, wait_seconds=7)
    events = outer_loop_events(parse_program(PROGRAM), rates, {"rare": 0.25}.__getitem__)
    product = 2 * 64 * 32 * 16
    assert [(event.kind, event.times, event.flops, event.bytes, event.seconds) for event in events] == [
        ("kernel", 3, product, 2 * (64 * 32 + 32 * 16 + 64 * 16), product),  # it reads one layer of the stack
        ("kernel", 1, 0, 40 + 4 + 40, 100),  # it writes one row in place
        ("conditional", 1, 0, 0, 7),
        ("loop", 0.5, 0, 0, 7),
        ("kernel", 0.25, 0, 4 + 1, 100),
        ("kernel", 0.25, 0, 8000, 8000),
    ]
    assert total_seconds(events) == 3 * product + 100 + 7 + 3.5 + 25 + 2000


def test_it_takes_the_flags_of_train(tmp_path):
    flags = ["--learner", "sac", "--learner.batch-size", "64", "--deterministic", "True", "--out", str(tmp_path / "r")]
    config, *own = parse_compile("wide", [*flags, "--target", "a100", "--json", "--runs", "8"])
    assert config == parse_train("wide", flags)[0]
    assert own == ["a100", 8, True, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "h10"], "did you mean h100"),
        (["--json", "wide"], "needs the extra cuda"),
        (["--hlo", "absent/step.hlo"], "cannot be written"),
        (["--runs", "0"], "at least 1"),
        (["--hosts", "2"], "one host"),
        (["--platform", "tpu"], "targets are GPUs"),
    ],
)
def test_a_mistake_is_named_before_any_compile(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(targets, "has_cuda_compiler", lambda: False)
    assert main(["compile", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_loop_that_states_its_bound_counts_at_it():
    bounded = PROGRAM.replace("body=%nothing", f'body=%layer_body, metadata={{op_name="a/jvp({TURNS}5)/while"}}')
    events = outer_loop_events(parse_program(bounded), Rates(1, 1, 1), {"rare": 1}.__getitem__)
    assert [(event.kind, event.times) for event in events[3:]] == [
        ("bounded", 6),
        ("kernel", 5),
        ("kernel", 5),
        ("kernel", 1),
    ]


# Each Python has its own lock, and so its own JAX.
each_python = pytest.mark.parametrize("python", os.environ.get("MAGELLAX_CUDA_PYTHON", "").split(os.pathsep))


def compiled(python, *flags, gigabytes=None):
    command, env = [python, "-P", "-m", "magellax.experiments", "compile", "--json", *flags], dict(os.environ)
    if gigabytes:
        env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(gigabytes * 1e9 / targets.TARGETS["h100"].memory)
    done = subprocess.run(command, stdout=subprocess.PIPE, env=env | {"HF_HUB_OFFLINE": "1", "XLA_FLAGS": ""})
    assert done.returncode == 0
    return json.loads(done.stdout)


@pytest.mark.cuda
@each_python
@pytest.mark.usefixtures("optimized")
def test_no_layer_of_a_pretrained_model_waits_for_the_host(python, tmp_path):
    config = json.loads((OFFLINE_MODEL / "config.json").read_text()) | {"num_layers": 1, "num_decoder_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_bytes((OFFLINE_MODEL / "tokenizer.json").read_bytes())
    found = compiled(
        python, "paper", "--model", tmp_path, "--agent.critic", "candidate", "--hlo", tmp_path / "step.hlo"
    )
    assert (found["dtype"], found["attention"], found["fits"]) == ("bfloat16", "cudnn", True)
    assert set(found["host_waits_by_cause"]) == {"overflow", "refresh"}
    assert found["host_waits"] <= 8
    assert "__cudnn$fmha" in (tmp_path / "step.hlo").read_text()


@pytest.mark.cuda
@pytest.mark.exhaustive
@each_python
@pytest.mark.usefixtures("optimized")
def test_wide_is_one_batch_that_waits_only_for_its_refresh(python):
    found = compiled(python, "wide", "--target", "h100")
    assert found["micro_batch"] >= 4096
    assert found["host_waits_by_cause"] == {"refresh": 2}
    assert found["loops_of_unknown_length"] == 0
    assert found["kernels"] < 1000


def qwen(folder, **changes):
    (folder / "config.json").write_text(json.dumps(QWEN3_06B | changes))
    (folder / "tokenizer.json").write_bytes((TINY_LLAMA / "tokenizer.json").read_bytes())
    return folder


@pytest.mark.cuda
@each_python
@pytest.mark.usefixtures("optimized")
def test_writing_splits_its_groups_to_fit_and_waits_for_the_host_once_a_stride(python, tmp_path):
    sizes = "--rollout.envs", "2", "--learner.max-tokens", "64", "--learner.supervised-steps", "0"
    more = "--rollout.group-size", "6", "--curriculum", "uniform", "--hlo", tmp_path / "step.hlo"
    more += "--backbone.lora-layers", "query", "value"  # the state of all layers would not fit
    found = compiled(python, "reasoning", "--model", qwen(tmp_path), *sizes, *more, gigabytes=2.5)
    assert found["fits"] and found["micro_batch"] < 6
    assert found["memory_bytes"] <= found["planned_bytes"] < 1.5 * found["memory_bytes"]
    assert "layers" not in found["host_waits_by_cause"] and found["loops_of_unknown_length"] == 0
    assert found["host_waits"] <= 16
    assert "__cudnn$fmha" in (tmp_path / "step.hlo").read_text()


@pytest.mark.cuda
@each_python
@pytest.mark.usefixtures("optimized")
def test_a_conversation_waits_for_the_host_once_a_turn(python):
    found = compiled(
        python, "multi-turn", "--env", "guess-number", "--curriculum", "uniform", "--rollout.thinking", "8"
    )
    assert found["host_waits_by_cause"]["other"] <= 6 + 2 and found["loops_of_unknown_length"] == 0
    assert found["memory_bytes"] <= found["planned_bytes"]


@pytest.mark.cuda
@pytest.mark.exhaustive
@each_python
@pytest.mark.usefixtures("optimized")
def test_long_completions_fit_a_small_card(python, tmp_path):
    found = compiled(python, "reasoning", "--model", qwen(tmp_path), "--learner.max-tokens", "2048", gigabytes=18)
    assert found["memory_bytes"] <= found["planned_bytes"] <= 18e9


@pytest.mark.cuda
@pytest.mark.exhaustive
@each_python
@pytest.mark.parametrize(
    "preset", sorted(PRESETS.keys() - {"semantic", "simulated-maths"})
)  # those need more installed
@pytest.mark.usefixtures("optimized")
def test_every_preset_compiles(python, preset, tmp_path):
    (tmp_path / "p.jsonl").write_text("".join(f'{{"prompt": "Grow {n}"}}\n' for n in range(99)))
    problems = (
        "--model",
        qwen(tmp_path),
        "--goals",
        tmp_path / "p.jsonl",
        "--reward",
        "magellax.experiments.bench.grpo:checksum",
    )
    offline = {"paper": ("--model", OFFLINE_MODEL), "t5-grasp": ("--model", OFFLINE_MODEL), "problems": problems}
    assert compiled(python, preset, *offline.get(preset, ()))["fits"]
