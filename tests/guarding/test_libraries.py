"""No false alarms in other people's code, and the right message when a bad id is planted."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import pyguard_kernels as pg
from tests.helpers import import_monai

pytestmark = pytest.mark.slow

_TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}


def _loss_and_gradients(model, loss):
    return loss, torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def assert_undisturbed(model, step):
    def observe():
        torch.manual_seed(1)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            results = [step() for _ in range(6)]  # past the calls that look for likely mistakes
        return results, {str(warning.message) for warning in seen}

    expected, their_own_warnings = observe()
    for block in (pg.guard(), pg.guard(deferred=True), pg.watch(model)):
        with block:
            results, said = observe()
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        assert said <= their_own_warnings


def message_of(step):
    with pg.guard(), pytest.raises(pg.GuardError) as caught:
        step()
    text = str(caught.value)
    assert f"--> {__file__}:" in text
    return " ".join(text.split())


def test_bert():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(**_TINY, intermediate_size=16, max_position_embeddings=12)
    model = transformers.BertForMaskedLM(config)
    ids = torch.randint(50, (2, 8))
    labels = ids.masked_fill(torch.arange(8) % 2 == 0, -100)
    mask = torch.arange(8) < torch.tensor([[8], [5]])

    def step():
        return _loss_and_gradients(model, model(ids, mask, labels=labels).loss)

    assert_undisturbed(model, step)
    ids[1, 6:] = 50
    text = message_of(step)
    assert "bert.embeddings.word_embeddings (Embedding in BertForMaskedLM)" in text
    assert "modeling_bert.py" in text and "input[1, 6] = 50" in text and "pad token" in text


def test_gpt2_with_generate():
    transformers = pytest.importorskip("transformers")
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**_TINY, **tokens, n_positions=12))
    ids = torch.randint(1, 50, (2, 4))

    def generate(count, **options):
        mask = torch.ones_like(ids)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(ids, attention_mask=mask, **lengths, **options)

    def step():
        texts = generate(3, do_sample=True, top_p=0.9), generate(3, num_beams=2)
        return texts, _loss_and_gradients(model, model(ids, labels=ids).loss)

    assert_undisturbed(model, step)
    text = message_of(lambda: generate(12))
    assert "transformer.wpe" in text and "outgrown the table" in text


def test_segformer():
    transformers = pytest.importorskip("transformers")
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4}
    config = transformers.SegformerConfig(**sizes, decoder_hidden_size=8, num_labels=5)
    model = transformers.SegformerForSemanticSegmentation(config)
    images, masks = torch.randn(2, 3, 32, 32), torch.randint(5, (2, 32, 32))
    masks[:, 0] = 255

    def step():
        return _loss_and_gradients(model, model(images, labels=masks).loss)

    assert_undisturbed(model, step)
    masks[1, 7, 9] = 5
    text = message_of(step)
    assert text.startswith("cross_entropy: 1 of 2,048") and "target[1, 7, 9] = 5" in text


def test_monai_dice_and_cross_entropy():
    monai = import_monai()
    model = monai.networks.nets.UNet(3, 1, 3, channels=(4, 8), strides=(2,))
    criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    volumes = monai.data.MetaTensor(torch.randn(2, 1, 8, 8, 8))
    labels = monai.data.MetaTensor(torch.randint(3, (2, 1, 8, 8, 8)).float())

    def step():
        return _loss_and_gradients(model, criterion(model(volumes), labels))

    assert_undisturbed(model, step)
    labels[1, 0, 2, 3, 4] = 255
    text = message_of(step)
    assert text.startswith("scatter_: 1 of 1,024") and "index[1, 0, 2, 3, 4] = 255" in text
    assert "void label" in text and "ignore_index" not in text


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 3))

        def training_step(self, batch, _):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, labels = Classifier(), torch.arange(8) % 3
    start = {name: t.clone() for name, t in model.state_dict().items()}
    batches = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.arange(8), labels), 4
    )

    def fit():
        model.load_state_dict(start)
        quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "logger"], False)
        trainer = lightning.Trainer(
            **quiet,
            enable_checkpointing=False,
            accelerator="cpu",
            max_epochs=1,
            default_root_dir=tmp_path,
        )
        trainer.fit(model, batches)
        return [parameter.detach().clone() for parameter in model.parameters()]

    assert_undisturbed(model, fit)
    labels[5] = -1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        text = message_of(fit)
    assert "in training_step" in text and "ignore_index=-1" in text
