"""The sample is found however it was loaded, and loading stays as it was."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, IterableDataset, Subset

import pyguard_kernels as pg
from pyguard_kernels.provenance import files, history
from tests.provenance.data import Crops, first_report, loss_of, masks, named, read_ahead


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "in_order": False},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_error_names_the_sample_and_its_file(tmp_path, options):
    report = first_report(read_ahead(DataLoader(Crops(tmp_path), 4, shuffle=True, **options)))
    assert [(s.index, s.files) for s in report.samples] == [(13, [str(tmp_path / "f13.png")])]
    assert f"\n  sample:  dataset[13] ({tmp_path}/f13.png)" in report.message


def test_a_deferred_failure_is_traced_to_its_own_batch(tmp_path, gpu):
    loader = DataLoader(Crops(tmp_path), 2)

    def step(batch):
        pg.check_index(batch[1].to(gpu), 5)

    assert named(first_report(loader, step, deferred=True)) == [13]


def test_subsets_and_concatenations_are_seen_through(tmp_path):
    clean = [(torch.rand(3, 40, 40), torch.zeros(40, 40).long())] * 3
    data = Subset(ConcatDataset([clean, Subset(Crops(tmp_path), range(10, 20))]), [8, 6, 1])
    (sample,) = first_report(DataLoader(data, 3)).samples
    assert (sample.index, sample.name) == (13, "dataset.dataset.datasets[1].dataset[13]")
    assert sample.files == [str(tmp_path / "f13.png")]


def _readers():
    yield "npy", np.save, np.load
    nibabel = pytest.importorskip("nibabel")
    yield (
        "nii.gz",
        lambda path, mask: nibabel.save(nibabel.Nifti1Image(mask, np.eye(4)), path),
        lambda path: nibabel.load(path).get_fdata(),
    )
    cv2, itk = pytest.importorskip("cv2"), pytest.importorskip("SimpleITK")
    yield "png", None, lambda path: cv2.imread(path, cv2.IMREAD_UNCHANGED)
    yield "png", None, lambda path: itk.GetArrayFromImage(itk.ReadImage(path))


@pytest.mark.parametrize("library", range(4), ids=["numpy", "nibabel", "opencv", "simpleitk"])
def test_each_librarys_files_are_named(tmp_path, library):
    suffix, write, read = list(_readers())[library]
    (sample,) = first_report(DataLoader(Crops(tmp_path, None, suffix, write, read), 4)).samples
    assert sample.files == [str(tmp_path / f"f13.{suffix}")]


def test_a_file_that_is_picked_at_random_is_not_named(tmp_path):
    class Mixed(Crops):
        def __getitem__(self, index):
            self.read(random.choice(self.paths))
            return super().__getitem__(index)

    (sample,) = first_report(DataLoader(Mixed(tmp_path), 4)).samples
    assert sample.files == [str(tmp_path / "f13.png")]


def test_a_sample_that_hangs_when_loaded_again_keeps_its_index(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE", 0.2)
    data = Crops(tmp_path)

    def step(batch):
        read, data.read = data.read, lambda path: sum(iter(int, 1))
        loss_of(batch[1])
        data.read = read

    assert [(s.index, s.files) for s in first_report(DataLoader(data, 4), step).samples] == [
        (13, [])
    ]


class Stream(IterableDataset):
    def __iter__(self):
        return ((0.5, torch.from_numpy(mask).long()) for mask in masks(14))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_stream_gives_the_place(options):
    loader = DataLoader(Stream(), 4, **options)
    with pg.guard():
        next(iter(loader))  # a pass that is given up
        assert "item 13 of the stream" in first_report(loader).message


def test_a_sampler_that_draws_whole_batches():
    data = torch.utils.data.TensorDataset(torch.zeros(24), torch.from_numpy(masks()).long())
    loader = DataLoader(data, None, sampler=BatchSampler(range(24), 5, False))
    assert named(first_report(loader)) == [13]


class Sorting(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(sorted(index) if isinstance(index, list) else index)


class SortingMany(torch.utils.data.TensorDataset):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


@pytest.mark.parametrize("in_subset", [False, True])
@pytest.mark.parametrize("kind", [Sorting, SortingMany])
def test_a_data_set_that_sorts_its_indices_gives_candidates(kind, in_subset):
    data, drawn = kind(torch.zeros(24), torch.from_numpy(masks()).long()), [[20, 2, 13]]
    data = Subset(data, range(24)) if in_subset else data
    options = (
        {"batch_size": None, "sampler": drawn} if kind is Sorting else {"batch_sampler": drawn}
    )
    samples = first_report(DataLoader(data, **options)).samples
    assert [(s.index, s.is_certain) for s in samples] == [(2, False), (20, False), (13, False)]


def test_a_hugging_face_data_set_keeps_its_order():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"mask": masks()}).with_format("torch")
    loader = DataLoader(data, batch_sampler=[[20, 2, 13]])
    assert named(first_report(loader, lambda batch: loss_of(batch["mask"]))) == [13]


@pytest.mark.parametrize("workers", [0, 1])
def test_no_batch_and_no_random_stream_changes(tmp_path, workers):
    def run(guarded):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        data, seen = Crops(tmp_path), []
        with pg.guard() if guarded else torch.enable_grad():
            for batch in DataLoader(data, 4, shuffle=True, num_workers=workers):
                seen.append((type(batch), [part.tolist() for part in batch]))
                try:
                    loss_of(batch[1])
                except IndexError as error:
                    assert not guarded or error.report.samples[0].files
        return seen, random.random(), np.random.rand(), torch.rand(1).item(), data.rng.random()

    assert run(True) == run(False)


def test_an_open_file_keeps_its_position(tmp_path):
    class Records:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return 0.5, file.read(1)[0]

    (tmp_path / "records").write_bytes(bytes([0, 9, 1, 2, 3, 4]))
    with open(tmp_path / "records", "rb", buffering=0) as file:
        assert named(first_report(DataLoader(Records(), 3))) == [1] and file.tell() == 3


def test_samples_of_any_kind_pass_through():
    odd = [object(), "text", [1, "a", 2], [1, [2], 3], 2**80, torch.ones(2, 2).to_sparse(), {}]
    with pg.guard():
        for sample in odd:
            assert next(iter(DataLoader([sample], collate_fn=list)))[0] is sample


def test_memory_is_bounded_and_given_back(monkeypatch):
    monkeypatch.setattr(history, "_MOST_BYTES", 100_000)
    make_iterator = vars(DataLoader)["_get_iterator"]
    with pg.guard():
        iterator = iter(loader := DataLoader(torch.zeros(400, 1000).long(), 4))
        list(loader)
        assert len(history.history.latest()) == 3
    assert next(iterator).shape == (4, 1000)
    assert not history.history.latest() and vars(DataLoader)["_get_iterator"] is make_iterator


def test_reports_are_pickled_with_their_samples_and_open_without(tmp_path):
    report = first_report(DataLoader(Crops(tmp_path), 4))
    assert pickle.loads(pickle.dumps(report)).samples == report.samples != []
    del vars(report)["samples"]
    assert pickle.loads(pickle.dumps(report)).samples == []
