"""Standing in under spconv's name."""

import textwrap

from processes import run

FRAMEWORK = """
    import importlib.util
    import pickle

    import numpy as np
    import torch


    class Scans:
        def __init__(self):
            from spconv.utils import Point2VoxelCPU3d

            self.voxelizer = Point2VoxelCPU3d(
                vsize_xyz=[1, 1, 1],
                coors_range_xyz=np.array([0, 0, 0, 4, 3, 2], np.float32),
                num_point_features=4,
                max_num_points_per_voxel=2,
                max_num_voxels=5,
            )

        def __len__(self):
            return 1

        def __getitem__(self, _):
            import cumm.tensorview as tv
            import spconv.pytorch as spconv

            points = np.array([[3.5, 1.5, 0.5, 7], [3.2, 1.2, 0.2, 1]], np.float32)
            results = self.voxelizer.point_to_voxel(tv.from_numpy(points))
            voxels, cells, counts = (part.numpy() for part in results)
            features = torch.from_numpy(voxels.sum(1) / counts[:, None]).float()
            indices = torch.from_numpy(np.pad(cells, [(0, 0), (1, 0)]))
            return spconv.SparseConvTensor(features, indices, self.voxelizer.grid_size, 1)


    if __name__ == "__main__":
        import sparsepool.compat.spconv as ours

        ours.install()
        ours.install()

        import spconv

        assert float(spconv.__version__[2:]) >= 2.2 and spconv.__version__ == "2.3.8"
        spconv.constants.SPCONV_USE_DIRECT_TABLE = False
        assert importlib.util.find_spec("spconv") and importlib.util.find_spec("spconv.pytorch")

        from spconv import SparseConvTensor, SubMConv3d
        from spconv.utils import VoxelGeneratorV2

        cloud = np.array([[3.5, 1.5, 0.5, 7], [9, 9, 9, 9], [3.2, 1.2, 0.2, 1]], np.float32)
        generator = VoxelGeneratorV2([1, 1, 1], [0, 0, 0, 4, 3, 2], 3)
        made = generator.generate(cloud)
        assert generator.grid_size.tolist() == [4, 3, 2] and made["coordinates"].tolist() == [[0, 1, 3]]
        assert made["voxels"][0, :, 3].tolist() == [7, 1, 0] and made["num_points_per_voxel"].tolist() == [2]
        assert issubclass(SubMConv3d, ours.SubMConv3d) and SparseConvTensor is ours.SparseConvTensor

        import spconv.pytorch as spconv
        from spconv.core import ConvAlgo
        from spconv.pytorch import functional, ops
        from spconv.pytorch.conv import SparseConvolution
        from spconv.pytorch.core import SparseConvTensor
        from spconv.pytorch.modules import SparseModule, is_spconv_module
        from spconv.pytorch.utils import PointToVoxel

        assert spconv is ours and SparseConvTensor is ours.SparseConvTensor
        layer = pickle.loads(pickle.dumps(spconv.SubMConv3d(4, 4, 3, algo=ConvAlgo.Native)))
        assert isinstance(layer, SparseConvolution) and isinstance(layer, SparseModule)
        (x,) = torch.utils.data.DataLoader(Scans(), None, num_workers=1, multiprocessing_context="spawn")
        print(x.features[0, 3].item(), x.indices.tolist(), list(layer(x).dense().shape))
"""


def test_install_serves_a_framework_and_its_spawned_workers(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(FRAMEWORK))
    assert run(script) == "4.0 [[0, 0, 1, 3]] [1, 4, 2, 3, 4]"
