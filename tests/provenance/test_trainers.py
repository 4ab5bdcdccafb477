"""Unchanged programs under `pyguard run`."""

import pytest

from tests.helpers import printed, run_script

pytestmark = pytest.mark.slow
RUN = "-m", "pyguard_kernels", "run"


def test_segformer_with_trainer_names_the_file_in_its_first_error(tmp_path):
    pytest.importorskip("accelerate"), pytest.importorskip("transformers")
    source = """
        import pathlib, torch
        from transformers import SegformerConfig, SegformerForSemanticSegmentation
        from transformers import Trainer, TrainingArguments
        from tests.provenance.data import Crops, masks

        class Scenes(Crops):
            def __getitem__(self, index):
                return dict(zip(("pixel_values", "labels"), super().__getitem__(index)))

        if __name__ == "__main__":  # from Python 3.14, a worker imports this script
            pathlib.Path("masks").mkdir()
            config = SegformerConfig(
                num_labels=5, depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4,
                decoder_hidden_size=8,
            )
            arguments = TrainingArguments(
                "out", per_device_train_batch_size=4, gradient_accumulation_steps=4, use_cpu=True,
                dataloader_num_workers=2, num_train_epochs=1, report_to=[], save_strategy="no",
            )
            data = Scenes(pathlib.Path("masks"), masks(200, bad=[137]))
            model = SegformerForSemanticSegmentation(config)
            Trainer(model, arguments, train_dataset=data).train()
    """
    done = run_script(tmp_path, source, *RUN)
    assert done.returncode == 1 and " dataset[137] (masks/f137.png)\n" in done.stderr, done.stderr


def test_the_rank_that_holds_the_sample_names_it(tmp_path):
    source = """
        import pathlib, torch, torch.distributed as dist
        from torch.utils.data import DataLoader, DistributedSampler
        from tests.provenance.data import Crops, loss_of
        import pyguard_kernels as pg

        def work(rank, data):
            store = dist.FileStore("store", 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            try:
                for _, labels in DataLoader(data, 4, sampler=DistributedSampler(data)):
                    loss_of(labels)
            except pg.GuardError as error:
                print(rank == error.report.rank, *error.report.samples[0].files, flush=True)
            dist.barrier()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, (Crops(pathlib.Path()),), 2)
    """
    done = run_script(tmp_path, source, *RUN)
    assert printed(done) == ["True f13.png"], done.stderr
