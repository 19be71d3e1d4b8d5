"""The model of a TPU, on listings that need no compiler."""

import pytest

from mla_jax.tools.bench import bundles, tpu_model
from mla_jax.tools.bench.hardware import Hardware
from mla_jax.tools.bench.tpu_compiler import read_dump

LOOP = """
     0   :  { %s1_s0 = smov.u32 0 }
   0x1 LB: > { %2 = dma.hbm_to_vmem [thread:$0] 0, 100, 0, [#allocation1] } /* Start region 1 */
   0x2   : > { %s3_s0 = sadd.s32 1, %s1_s0  ;;  %v4_v0 = vadd.f32 %v5_v1, %v6_v2 }
   0x3   : > { %p7_p0 = scmp.lt.s32.totalorder %s3_s0, 3 }
   0x4   : > { %8 = sbr.rel (%p7_p0) target = $region1  ;;  %9 = dma.done.wait [#allocation1], 100 }
   0x5   : > { %10 = vsyncadd [#allocation1], 4294967196 } /* End region 1 */
"""


@pytest.mark.parametrize(("bandwidth", "cycles"), [(3200, 1 + 3 * 5), (32, 1 + 3 * 102)])
def test_the_model_takes_the_longer_of_compute_and_dma(bandwidth, cycles):
    hardware = Hardware(bandwidth, {}, clock=1, delay_slots=1)
    found = tpu_model.model(bundles.parse(LOOP), hardware, {})
    assert (found.seconds, found.hbm_bytes, found.bundles) == (cycles, 9600, 16)
    with pytest.raises(ValueError, match="never started"):
        tpu_model.model(bundles.parse(LOOP.replace("0, 100, 0", "0, 99, 0")), hardware, {})


DIVISION = """
     0   :  { %1 = sdivrem.u32 47, 10 /* kDivAndRem */ }
   0x1   :  { %2 = sdivrem.u32 23, 20 /* kRem */  ;;  %s3_s0 = spop.drf %1 }
   0x2   :  { %s4_s1 = spop.drf %1 }
   0x3   :  { %s5_s2 = spop.drf %2  ;;  %s6_s0 = smul.u32 100, %s3_s0 }
   0x4   :  { %s7_s1 = smul.u32 10, %s4_s1  ;;  %s8_s0 = sadd.s32 %s6_s0, %s5_s2 }
   0x5   :  { %s9_s0 = sadd.s32 %s8_s0, %s7_s1 }
   0x6   :  { %10 = dma.hbm_to_vmem [thread:$0] 0, %s9_s0, 0, [#allocation1] }
   0x7   :  { %11 = dma.done.wait [#allocation1], 473  ;;  %12 = vsyncadd [#allocation1], -473 }
"""


def test_the_model_pops_a_divisions_results_in_order():
    found = tpu_model.model(bundles.parse(DIVISION), Hardware(1, {}, clock=1), {})
    assert found.hbm_bytes == 473 * 32


@pytest.mark.parametrize("naming", ["17-{kernel}-54-{stage}.txt", "17-55-{kernel}-{stage}.txt"])
def test_a_dump_is_found_under_each_of_libtpus_names(tmp_path, naming):
    for kernel, stage in [("ours.1", "packed-bundles-post-ra"), ("ours.12", "post-ra")]:
        (tmp_path / naming.format(kernel=kernel, stage=stage)).write_text("another")
    with pytest.raises(FileNotFoundError, match="no post-ra of ours.1"):
        read_dump(tmp_path, "ours.1", "post-ra")
    (tmp_path / naming.format(kernel="ours.1", stage="post-ra")).write_text("wanted")
    assert read_dump(tmp_path, "ours.1", "post-ra") == "wanted"
