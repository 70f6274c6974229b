"""The DeepSpeed internals that gevlm relies on. test_sharding.py covers the layout of ZeRO's partitions."""

from gevlm.train import deepspeed_compat


def test_shared_memory_op_is_not_built_once_disabled(monkeypatch):
    import deepspeed
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.ops.op_builder.cpu.comm import ShareMemCommBuilder

    def fail_to_load(*arguments, **options):
        raise AssertionError("DeepSpeed tried to compile its shared-memory op")

    monkeypatch.setattr(ShareMemCommBuilder, "load", fail_to_load)
    monkeypatch.setitem(deepspeed.ops.__compatible_ops__, ShareMemCommBuilder.NAME, True)
    deepspeed_compat.disable_shared_memory_op()
    assert deepspeed.ops.__compatible_ops__[ShareMemCommBuilder.NAME] is False
    assert build_shm_op() is None
