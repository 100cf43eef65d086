from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.environment.facts import FLASH, TE, Device
from composer_ext.environment.findings import IDS, errors
from composer_ext.environment.rules import judge
from composer_ext.environment.run_spec import Layer, StockFP8
from composer_ext.environment.toolchain import Tools
from composer_ext.errors import install_command
from tests.environment.machines import CAPABILITIES, job, machine, newer, only, package, severities

SOURCE_BUILD = {TE: package("2.12.0.dev0+5671fd3", pure_python=False)}
INSTALL_TE = install_command("--te")
NEWEST = ("2.16.0", "0.18.0", "13.4.3.11", "9.28.1", "2.21.0")
DELAYED = job(recipe="delayed")


@pytest.mark.parametrize(
    ("facts", "run"),
    [
        pytest.param(machine("A100", te=None), job("none"), id="A100"),
        pytest.param(machine("L40S"), job(), id="L40S"),
        pytest.param(machine("H100"), job(), id="H100"),
        pytest.param(machine("H100"), job(recipe="delayed", checkpoint={"reentrant": True}), id="H100-delayed"),
        pytest.param(machine("H100", te=None), job("torchao", "rowwise"), id="H100-torchao"),
        pytest.param(machine("H100", cuda="13.0"), job(recipe="blockwise"), id="H100-blockwise"),
        pytest.param(machine("B200", cuda="12.8"), job(recipe="mxfp8"), id="B200"),
        pytest.param(machine("H100", te=None, packages=SOURCE_BUILD), job(), id="source-build"),
        pytest.param(machine(None, te=None, cuda=None), job("emulated"), id="laptop"),
    ],
)
def test_a_healthy_machine_has_no_finding(facts, run):
    assert judge(facts, run) == []


@given(
    gpu=st.sampled_from([None, *CAPABILITIES]),
    te=st.sampled_from([None, "0.10", "1.4", "1.11", "2.1", "2.6.0", "2.21.0", "9.0"]),
    flash=st.sampled_from([None, "1.0.7", "2.8.3+local", "3.1"]),
    core=st.sampled_from([None, "2.5"]),
    failure=st.sampled_from([None, "undefined symbol", "0 active drivers"]),
    backend=st.sampled_from(list(BACKENDS)),
    assumed=st.booleans(),
    choice=st.data(),
)
def test_any_install_is_judged_and_what_a_run_does_not_use_is_no_error(
    gpu, te, flash, core, failure, backend, assumed, choice
):
    packages = {FLASH: flash, f"{TE}-cu13": core, "triton": "2.1.0"}
    failures = dict.fromkeys([TE, FLASH, "triton", "torchao"], failure)
    facts = machine(gpu, te, "12.8", packages=packages, failures=failures, assumed=assumed and bool(gpu))
    found = judge(facts, job(backend, choice.draw(st.sampled_from(BACKENDS[backend].recipes)), flash=backend != "none"))
    assert {finding.id for finding in found} <= IDS.keys()
    assert all(finding.fix for finding in found if finding.severity != "info")
    if backend == "none":
        assert errors(found) == []


@pytest.mark.parametrize("backend", ["te", "torchao"])
def test_fp8_needs_capability_8_9_on_every_gpu(backend):
    mixed = machine(devices=(Device("H100", (9, 0)), Device("A100", (8, 0))))
    found = only("gpu-capability", judge(mixed, job(backend)))
    assert (found.severity, "A100" in found.message, "backend=none" in found.fix) == ("error", True, True)
    assert severities(machine("A100"), job("emulated")) == {}


@pytest.mark.parametrize(("gpu", "works"), [("H100", False), ("B200", True), ("RTX 5090", False)])
def test_mxfp8_has_a_ceiling_as_well_as_a_floor(gpu, works):
    assert severities(machine(gpu, cuda="12.8"), job(recipe="mxfp8")) == ({} if works else {"gpu-capability": "error"})


@pytest.mark.parametrize(
    ("facts", "run", "expected"),
    [
        (machine(None), job(), {"gpu-missing": "error"}),
        (machine("L40S", cuda="12.9"), job(recipe="blockwise"), {"gpu-capability": "error"}),
        (machine("L40S"), job("torchao", "rowwise"), {"gpu-capability": "warning"}),
        (machine(), job(recipe="blockwise"), {"cuda-version": "error"}),
        (machine("L40S", cuda="12.0"), job("torchao"), {"cuda-version": "error"}),
        (machine("B200"), job("none"), {"cuda-version": "error"}),
        (machine(cuda=None, assumed=True), job("none"), {"cuda-version": "error", "not-checked": "info"}),
        (machine("B200", "2.7.0", "12.9", packages={FLASH: "2.8.1"}), job(recipe="blockwise"), {"te-recipe": "error"}),
        (machine(driver="470.57.02", devices=()), job(), {"gpu-missing": "error", "driver-version": "error"}),
        (machine(driver="470.57.02", devices=()), job("none"), {"driver-version": "warning"}),
        (machine(driver="470.57.02"), job(), {"driver-version": "warning"}),
        (machine(driver="535.104.05"), job(), {"driver-version": "info"}),
        (machine(local_ranks=9), job(), {"gpu-count": "error"}),
        (machine(te="2.21.0", failures={TE: "cuDNN 9.12"}), job(), {"cudnn-version": "error", "te-import": "error"}),
        (machine(te="2.21.0", cudnn="9.19.0"), job(), {}),
        (machine(cudnn="9.1.0"), job(), {"cudnn-version": "warning"}),
        (machine(te=None), job(), {"te-missing": "error"}),
        (machine(packages={f"{TE}-torch": None}), job(), {"te-packages": "error"}),
        (machine(packages={f"{TE}-torch": "2.18.0"}), job(), {"te-packages": "error"}),
        (machine(packages={TE: None}), job(), {"te-missing": "error"}),
        (machine(packages=SOURCE_BUILD), job(), {"te-packages": "error"}),
        (machine(failures={TE: "RuntimeError: 0 active drivers"}), job(), {"te-import": "error"}),
        (machine(failures={TE: "RuntimeError: 0 active drivers"}, assumed=True), job(), {"not-checked": "info"}),
        (machine(failures={TE: "SyntaxError"}, assumed=True), job(), {"te-import": "error", "not-checked": "info"}),
        (machine(failures={TE: "SyntaxError"}), job("torchao"), {"te-import": "warning"}),
        (machine(te="2.22.0", cudnn="9.19.0"), job(), {"newer-release": "warning"}),
        (machine(te="2.22.0"), job("torchao"), {}),
        (machine(packages={FLASH: None}), job(flash=False, picks_attention=True), {}),
        (machine(failures={FLASH: "OSError"}), job(flash=False, picks_attention=True), {"flash-import": "warning"}),
        (machine(failures={FLASH: "OSError"}), job(flash=False), {}),
        (machine(), job(head_size=320), {"flash-unsupported": "warning"}),
        (machine("V100", failures={FLASH: "ImportError"}), job("none"), {"flash-unsupported": "warning"}),
        (machine(packages={FLASH: "2.6.3"}), job("none"), {"flash-version": "warning"}),
        (machine(failures={"triton": "ImportError"}), job("torchao"), {"triton-import": "error"}),
        (machine(packages={"torchao": None}), job("emulated"), {"torchao-import": "error"}),
        (machine(packages={"torchao": "0.9.0"}), job("emulated"), {"torchao-version": "warning"}),
        (machine(packages={"mosaicml": None}), job(), {"composer-version": "error"}),
        (machine(packages={"torchvision": package("0.21.0", "torch==2.6.0")}), job(), {"composer-version": "warning"}),
        (machine(None, tools=Tools(compiler=False)), job("none", compile=True), {"compiler-missing": "error"}),
        (machine(None, tools=Tools(compiler=False)), job("none", compile={"backend": "eager"}), {}),
        (machine(world_size=8), job(global_batch=100), {"batch-size": "error"}),
        (machine(world_size=8), job(global_batch=96, microbatch=8), {"batch-size": "warning"}),
        (machine(world_size=8), job(global_batch=32, microbatch=8), {}),
    ],
)
def test_each_fault_gives_its_finding_and_no_other(facts, run, expected):
    assert severities(facts, run) == expected


def test_fixes_fit_what_is_installed():
    assert only("te-missing", judge(machine(te=None), job())).fix == INSTALL_TE
    stale = only("te-packages", judge(machine(packages={f"{TE}-torch": "2.18.0"}), job()))
    assert stale.fix == f"pip uninstall -y {TE} {TE}-cu12 {TE}-torch && {INSTALL_TE}"
    assert "--torch-backend=cu128 torch==2.7.0" in only("cuda-version", judge(machine("B200"), job())).fix
    assert only("cuda-version", judge(machine(), job(recipe="blockwise"))).fix.endswith(f"activate && {INSTALL_TE}")
    assert only("flash-version", judge(machine(te="2.8.0"), job())).fix.endswith(install_command("--flash-attn"))


def test_past_composers_pin_nothing_advises_going_back():
    assert judge(newer(*NEWEST, gpu="B200"), job(recipe="mxfp8")) == []
    assert judge(newer(*NEWEST), job(recipe="blockwise")) == []
    assert severities(newer("2.99.0", *NEWEST[1:]), job()) == {"newer-release": "warning"}
    broken = newer(*NEWEST, failures={"torch": "OSError", TE: "OSError", "torchao": "OSError"})
    found = [*judge(broken, job()), *judge(broken, job("torchao"))]
    assert errors(found) and not [finding for finding in found if "2.7" in finding.fix or "0.11" in finding.fix]


def test_torchaos_mxfp8_needs_blackwell_and_a_late_release_and_its_emulation_neither():
    assert severities(newer(*NEWEST, gpu="B200"), job("torchao", "mxfp8")) == {}
    assert severities(newer(*NEWEST), job("torchao", "mxfp8")) == {"gpu-capability": "error"}
    behind = only("torchao-version", judge(newer("2.16.0", "0.17.0", *NEWEST[2:], gpu="B200"), job("torchao", "mxfp8")))
    assert (behind.severity, behind.fix.endswith("torchao==0.18.0")) == ("error", True)
    assert "venv" in only("torchao-version", judge(machine("B200", cuda="12.8"), job("torchao", "mxfp8"))).fix
    assert severities(machine(None, te=None), job("emulated", "mxfp8")) == {}


def test_a_core_that_calls_a_function_that_torchs_cublas_lacks():
    def torch_2_11(te, **changes):
        return newer("2.11.0", "0.17.0", "13.1.0.3", "9.19.0", te, **changes)

    assert severities(torch_2_11("2.12.0"), job()) == {}
    assert severities(torch_2_11("2.19.0"), job()) == {"te-cublas": "info"}
    broken = torch_2_11("2.21.0", failures={TE: "OSError: undefined symbol: cublasLtGroupedMatrixLayoutInit_internal"})
    assert severities(broken, job()) == {"te-cublas": "error", "te-import": "error"}
    assert "ABI" not in only("te-import", judge(broken, job())).message


def test_cuda_12_wheels_with_no_toolkit_need_a_variable_and_no_reinstall():
    (found,) = judge(machine(failures={TE: "RuntimeError: cudart shared object not found."}), job())
    assert (found.id, found.fix) == ("te-import", "export NVRTC_HOME=/site-packages/nvidia/cuda_nvrtc")


def test_a_prebuilt_flash_attn_on_an_older_glibc():
    facts = machine(failures={FLASH: "ImportError: libc.so.6: version `GLIBC_2.32' not found"})
    found = only("flash-import", judge(replace(facts, tools=replace(facts.tools, glibc="2.31")), job("none")))
    assert ("2.31" in found.message, "FLASH_ATTENTION_FORCE_BUILD=TRUE" in found.fix) == (True, True)


def test_a_core_for_another_cuda_major_or_two_cores():
    for cores in ({f"{TE}-cu12": None, f"{TE}-cu13": "2.19.0"}, {f"{TE}-cu13": "2.19.0"}):
        found = only("te-cuda-major", judge(machine(packages=cores), job()))
        assert (found.severity, f"{TE}-cu13" in found.fix) == ("error", True)


def test_te_2_6_0_on_cuda_12():
    facts = machine(te="2.6.0", packages={FLASH: "2.8.1"}, imports={})
    assert severities(facts, job()) == {"te-cuda-major": "error"}
    assert severities(machine(te="2.6.0.post1", packages={FLASH: "2.8.1"}, imports={}), job()) == {}


def test_wheels_that_assume_a_newer_cublas():
    flash = {FLASH: "2.7.4.post1"}
    assert severities(machine(te="2.5.0", cuda="12.4", packages=flash), job()) == {"te-cublas": "warning"}
    assert severities(machine(te="2.7.0", cuda="12.4", packages=flash), job()) == {}


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        ({"nvcc": None}, "nvcc"),
        ({"nvcc": "11.7"}, "nvcc 11.7"),
        ({"compiler": False}, "C++ compiler"),
        ({"absent_headers": ("cudnn.h",)}, "cudnn.h"),
        ({"absent_headers": ("nccl.h",)}, "nccl.h"),
        ({"absent_headers": ("crt/host_config.h",)}, "crt/"),
    ],
)
def test_build_tools_are_checked_before_an_install_is_suggested(broken, words):
    tools = replace(machine().tools, **broken)
    assert words in only("te-build-tools", judge(machine(te=None, tools=tools), job())).message
    assert judge(machine(tools=tools), job()) == []


def test_glibc_too_old_for_the_core_wheel():
    tools = replace(machine().tools, glibc="2.17")
    assert severities(machine(te=None, tools=tools), job()) == {"te-missing": "error", "te-glibc": "warning"}


def test_the_combination_from_2023_that_built_and_never_ran():
    old = {"torch": "2.0.1", "mosaicml": "0.17.0", FLASH: "2.4.2", "torchvision": None}
    found = severities(machine(te=None, cuda="11.8", packages=old | {TE: package("1.0.0", pure_python=False)}), DELAYED)
    assert found == {"composer-version": "error", "flash-version": "error", "te-recompute": "error"}


def test_missing_flash_attn_gets_the_installers_command():
    found = only("flash-missing", judge(machine(packages={FLASH: None}), job()))
    assert (found.severity, found.fix) == ("warning", install_command("--flash-attn"))


@pytest.mark.parametrize(
    ("te", "flash", "severity"),
    [
        ("1.10.0", "2.6.3", "error"),
        ("1.10.0", "2.1.0", "error"),
        ("1.10.0", None, "error"),
        ("1.10.0", "2.5.8", None),
        ("1.13.0", None, None),
        ("2.4.0", "2.8.3", "warning"),
        ("2.19.0", "2.8.4", "warning"),
    ],
)
def test_flash_attn_outside_tes_range(te, flash, severity):
    found = severities(machine(te=te, packages={FLASH: flash}), job(recipe="delayed", flash=False))
    assert found.get("flash-version") == severity


@pytest.mark.parametrize("flash", ["2.8.3+cu12torch2.7", "2.8.3.post1"])
def test_a_version_suffix_is_compared_as_te_compares_it(flash):
    assert severities(machine(te="2.18.0", packages={FLASH: flash}), job()) == {"flash-version": "warning"}
    assert severities(machine(te="2.19.0", packages={FLASH: flash}), job()) == {}


def test_triton_against_torchs_own_pin():
    stale = machine(packages={"triton": "2.1.0"})
    found = only("triton-version", judge(stale, job("torchao")))
    assert (found.severity, found.fix.endswith("triton==3.3.0")) == ("error", True)
    assert severities(stale, job()) == {"triton-version": "warning"}
    assert severities(stale, job("none")) == {}
    assert severities(machine(packages={"triton": "3.3.1"}), job("torchao")) == {"triton-version": "warning"}


def recompute_faults(te, run=DELAYED):
    return " ".join(found.message for found in judge(machine(te=te), run) if found.id == "te-recompute")


def test_te_that_misses_nested_layers():
    assert "nested TE layers" in recompute_faults("1.6.0")
    assert "nested TE layers" not in recompute_faults("1.7.0")
    assert "no non-reentrant" in recompute_faults("1.4.0")
    assert "no non-reentrant" not in recompute_faults("1.4.0", job(recipe="delayed", checkpoint={"reentrant": True}))
    assert severities(machine(te="1.6.0"), DELAYED)["te-recompute"] == "error"


def test_te_that_loses_autocast():
    assert "without bf16 autocast" in only_message("te-recompute", "1.6.0", "791")
    assert "autocast" not in recompute_faults("1.7.0")


def test_te_that_never_updates_gradient_scales():
    assert "gradient scales" in only_message("te-recompute", "1.11.0", "1254")
    assert not recompute_faults("1.12.0")
    assert not recompute_faults("1.11.0", job(recipe="delayed", checkpoint={"targets": "none"}))


def test_te_that_overwrites_scales():
    assert all("overwrites" in only_message("te-recompute", te, "1723") for te in ("2.0.0", "2.3.0"))
    assert not any(map(recompute_faults, ("1.13.0", "2.4.0", "2.4.0.dev0+1a2b")))
    assert not recompute_faults("2.3.0", job(recipe="tensorwise"))


def test_te_that_recomputes_with_the_default_recipe():
    blackwell = machine("B200", "2.1.0", "12.8")
    assert "default recipe" in only("te-recompute", judge(blackwell, job(recipe="mxfp8"))).message
    assert severities(machine(te="2.1.0"), job())["te-recipe"] == "error"
    assert not recompute_faults("2.2.0", job())


def only_message(finding_id, te, pull):
    (found,) = [it for it in errors(judge(machine(te=te), DELAYED)) if it.id == finding_id and pull in it.message]
    return found.message


def test_widths_that_fp8_cannot_take():
    odd, wide = Layer("attn.out_proj", 712, 896), Layer("ffn.up_proj", 4096, 4096 + 32)
    assert severities(machine(), job(layers=(odd, wide))) == {"layer-shape": "warning"}
    assert severities(machine(), job(layers=(odd,))) == {"fp8-unused": "error"}
    assert severities(machine(cuda="12.9"), job(recipe="blockwise", layers=(wide,))) == {"fp8-unused": "error"}
    assert severities(machine(), job(recipe="delayed", layers=(odd, wide), stock=StockFP8())) == {
        "layer-shape": "error"
    }


def test_te_on_layers_too_small_to_gain():
    found = only("layer-small", judge(machine(), job(layers=(Layer("ffn.up_proj", 1024, 1024),))))
    assert (found.severity, "backend=none" in found.fix) == ("warning", True)
    assert judge(machine(), job(layers=(Layer("ffn.up_proj", 1024, 1040),))) == []


def test_rowwise_on_small_projections_and_torchao_without_compile():
    llama = (Layer("self_attn.q_proj", 4096, 4096), Layer("self_attn.k_proj", 4096, 1024))
    found = only("layer-small", judge(machine(), job("torchao", "rowwise", layers=llama)))
    assert found.fix.endswith("""'algorithms.fp8_ckpt.fp8.exclude=["self_attn.k_proj"]'""")
    assert severities(machine(), job("torchao", compile=False)) == {"torchao-eager": "warning"}


def test_torchao_releases_that_keep_weight_copies():
    found = only("torchao-version", judge(machine(packages={"torchao": "0.13.0"}), job("torchao")))
    assert ("FP8 copy of every weight" in found.message, "torchao>=0.11,<0.12" in found.fix) == (True, True)
    later = {"torch": "2.11.0", "torchao": "0.15.0", "torchvision": None}
    assert "torchao-version" not in severities(machine(packages=later), job("torchao"))


def test_the_memory_of_tes_weight_copies_is_estimated():
    found = only("fp8-memory", judge(machine(), job(checkpoint={"targets": "none"})))
    assert "8.00 GiB" in found.message  # 2 bytes for each of 32 × 2 × 4096 × 16384 weights.


def test_stock_composer_with_a_sharded_save():
    run = job(recipe="delayed", stock=StockFP8(sharded_save=True))
    assert severities(machine(), run) == {"te-extra-state": "warning"}
