"""Training loops, models, and the corners of torch's ops that real programs use."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import pyguard_kernels as pg
from tests.helpers import import_monai
from tests.valid_programs.registry import Tagger, batch, program, with_gradients


@program
def accumulation_clipping_and_a_scaler():
    model, scaler = Tagger(), torch.amp.GradScaler("cpu", init_scale=2.0**19)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(6):  # the first steps overflow
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = model(*batch())
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() < 2.0**19 and optimizer.state
    return model.state_dict(), optimizer.state_dict(), scaler.state_dict()


@program
def an_optimizer_with_a_closure():
    model, arguments, losses = Tagger(), batch(), []
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        losses.append(model(*arguments))
        losses[-1].backward()
        return losses[-1]

    optimizer.step(closure)
    return losses, model.state_dict()


@program
def batch_norm_pooling_and_ops_in_place():
    model = nn.Sequential(nn.Conv2d(1, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
    images = torch.randn(2, 1, 4, 4).to(memory_format=torch.channels_last)
    logits = F.max_unpool2d(*F.max_pool2d(model(images), 2, return_indices=True), 2)
    masks = torch.randint(4, (2, 4, 4))
    loss = F.cross_entropy(
        logits, masks, torch.tensor([0.0, 1, 2]), ignore_index=3, label_smoothing=0.1
    )
    return with_gradients(loss, model), model.state_dict()


@program
def a_transformers_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder, padding = nn.TransformerEncoder(layer, 1).eval(), torch.arange(4) > torch.ones(2, 1)
    with torch.inference_mode():
        return encoder(torch.randn(2, 4, 8), src_key_padding_mask=padding)


@program
def attention_masked_with_minus_inf():
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 1, 4)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    return with_gradients(attention(x, x, x, attn_mask=mask)[0], attention)


@program
def packed_sequences_and_ctc():
    lstm, lengths = nn.LSTM(2, 4), torch.tensor([3, 5])
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(5, 2, 2), lengths, enforce_sorted=False)
    scores = nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])[0].log_softmax(2)
    targets = torch.tensor([[1, -1], [2, 3]])  # padding may hold anything
    return with_gradients(F.ctc_loss(scores, targets, lengths, torch.tensor([1, 2])), lstm)


@program
def lazy_and_parametrized_modules():
    model = nn.Sequential(
        nn.LazyLinear(3), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
    )
    return with_gradients(model(torch.randn(2, 5)), model), model.state_dict()


@program
def tables_that_renormalise():
    table = nn.Embedding(5, 3, padding_idx=-1, max_norm=0.5)
    return with_gradients(table(torch.tensor([[4, 0], [0, 2]])), table), table.weight


@program
def sampling():
    p, kinds = torch.rand(3, 4), torch.distributions
    choice = kinds.Categorical(logits=p.masked_fill(torch.eye(3, 4) > 0, -torch.inf))
    draws = torch.multinomial(p, 2), p.bernoulli(), torch.poisson(p), torch.normal(0.0, p)
    return draws, choice.log_prob(choice.sample()), F.gumbel_softmax(p, hard=True)


@program
def indexing():
    x, ids = torch.randn(4, 3, requires_grad=True), torch.tensor([-1, 0, -4, 0])
    y = x.clone()
    y[ids[:2], 1:] += 1
    y[y > 1] = 0
    y.index_put_((ids,), x, accumulate=True)
    y.scatter_add_(0, ids.abs().clamp(max=3)[:, None].expand(4, 3), x)
    results = y.take(ids), y[ids[:0]], y[None, ..., torch.tensor(2)], y.masked_scatter(y < 0, x)
    counts = torch.bincount(ids.abs()), x.repeat_interleave(ids.abs(), 0), F.one_hot(ids.abs())
    return with_gradients(y, x), results, counts, [t.stride() for t in results]


@program
def errors_that_the_program_handles():
    caught = []
    for attempt in (
        lambda: torch.zeros(3)[5],
        lambda: torch.zeros(3).gather(1, torch.tensor([0])),
        lambda: F.cross_entropy(torch.zeros(2, 3), torch.zeros(5).long()),
    ):
        try:
            attempt()
        except IndexError:
            caught.append(IndexError)
        except ValueError:
            caught.append(ValueError)
        except RuntimeError:
            caught.append(RuntimeError)
    return caught


@program
def binary_losses_at_their_edges():
    p, target = torch.tensor([0.0, 1, 0.5], requires_grad=True), torch.tensor([0.0, 1, 0.3])
    rounded = target * (1 + 2**-23)
    loss = F.binary_cross_entropy(p, target) + F.binary_cross_entropy_with_logits(p, rounded)
    return with_gradients(loss, p), F.cross_entropy(torch.zeros(0, 3), torch.zeros(0).long())


@program
def tensors_without_data():
    with torch.device("meta"):
        on_meta = Tagger()(*batch()).shape
    with FakeTensorMode():
        return on_meta, tuple(Tagger()(*batch()).shape)


@program
def sparse_and_nested_tensors():
    graph, ids = torch.eye(3).to_sparse(), torch.tensor([2, 0])
    ragged = torch.nested.nested_tensor([ids, ids[:1]], layout=torch.jagged)
    rows = nn.Linear(2, 2)(nn.Embedding(3, 2)(ragged))
    return graph.index_select(0, ids).to_dense(), rows.values()


@program
def threads():
    model, batches = Tagger(), [batch() for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda batch: with_gradients(model(*batch), model), batches))


@program
def safe_modules():
    model = nn.Sequential(pg.nn.Embedding(9, 4), nn.Linear(4, 5))
    ids, labels = batch()
    logits, planes = model(ids), pg.safe_one_hot(labels, 5, ignore_index=-100)
    loss = pg.nn.CrossEntropyLoss()(logits, labels) + pg.nn.NLLLoss()(logits, labels)
    loss = loss + pg.nn.BCEWithLogitsLoss()(logits, planes)
    return with_gradients(loss + pg.nn.BCELoss()(logits.sigmoid(), planes), model)


@program
def safe_segmentation():
    model, masks = nn.Conv2d(2, 3, 2, stride=2), torch.randint(3, (2, 8, 8))
    masks[:, 0] = -100
    logits, coarse = model(torch.randn(2, 2, 8, 8)), masks[:, ::2, ::2]
    loss = pg.nn.CrossEntropyLoss(upsample=True)(logits, masks)
    loss = loss + pg.nn.DiceLoss(cross_entropy=1)(logits, coarse)
    loss = loss + pg.safe_sigmoid_focal_loss(logits, coarse, reduction="mean", ignore_index=-100)
    sums = pg.overlap_sums(logits, masks, activation="sigmoid", upsample=True)
    matrix = pg.confusion_matrix(logits, masks, upsample=True)
    return with_gradients(loss + sums.intersection.mean(), model), pg.iou(matrix)


_TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}


@program
def bert_with_checkpointing():
    transformers = pytest.importorskip("transformers")
    model = transformers.BertForMaskedLM(transformers.BertConfig(**_TINY, intermediate_size=16))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids, mask = torch.randint(50, (2, 8)), torch.arange(8) < torch.tensor([[8], [5]])
    return with_gradients(model(ids, mask, labels=ids.masked_fill(~mask, -100)).loss, model)


@program
def gpt2_with_generate():
    transformers = pytest.importorskip("transformers")
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**_TINY, **tokens))
    ids = torch.randint(1, 50, (2, 4))
    texts = [
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, **options)
        for options in ({"do_sample": True, "top_p": 0.9}, {"num_beams": 2})
    ]
    return texts, with_gradients(model(ids, labels=ids).loss, model)


@program
def segformer():
    transformers = pytest.importorskip("transformers")
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4}
    config = transformers.SegformerConfig(**sizes, decoder_hidden_size=8, num_labels=5)
    model = transformers.SegformerForSemanticSegmentation(config)
    masks = torch.randint(5, (2, 32, 32))
    masks[:, 0] = 255
    return with_gradients(model(torch.randn(2, 3, 32, 32), labels=masks).loss, model)


@program
def monai_on_meta_tensors():
    monai = import_monai()
    model = monai.networks.nets.UNet(3, 1, 3, channels=(4, 8), strides=(2,))
    volumes = monai.data.MetaTensor(torch.randn(2, 1, 8, 8, 8), meta={"case": 7})
    labels = monai.data.MetaTensor(torch.randint(3, (2, 1, 8, 8, 8)).float())
    loss = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)(model(volumes), labels)
    return with_gradients(loss, model), loss.meta["case"]


@program
def lightning_fit():
    lightning = pytest.importorskip("lightning")

    class Trained(lightning.LightningModule):
        def training_step(self, batch, _):
            return self.model(*batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trained = Trained()
    trained.model = Tagger()
    options = {"accelerator": "cpu", "max_epochs": 1, "accumulate_grad_batches": 2}
    lightning.Trainer(barebones=True, **options).fit(trained, iter([batch() for _ in range(4)]))
    return trained.state_dict()
