"""Makes the tests' short pairs take the paths that long ones do."""


def in_small_tiles(_rank):
    from dpojob_trainer.kernels import tiled_mlp

    tiled_mlp.TILE = 5
