"""A small segmentation run meets a bad label, prints the message, fixes it and trains on."""

import torch

import pyguard_kernels as pg

CLASSES = 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Blocks of noisy colour. From step 10 on, the masks mark a border as void."""
    masks = torch.randint(CLASSES, (8, 8, 8)).repeat_interleave(8, 1).repeat_interleave(8, 2)
    images = torch.eye(CLASSES, 3)[masks].permute(0, 3, 1, 2) + 0.3 * torch.randn(8, 3, 64, 64)
    if step >= 10:
        masks[3, 17, 40:43] = 255
    return images.to(DEVICE), masks.to(DEVICE, torch.uint8)


def main() -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(16, CLASSES, 1)
    ).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    criterion = pg.nn.CrossEntropyLoss()
    for step in range(41):
        images, masks = batch(step)
        logits = model(images)
        try:
            loss = criterion(logits, masks)
        except pg.GuardError as error:
            print(f"\nGuardError: {error}\n\nThe process is alive: taking the hint.\n")
            criterion.ignore_index = 255
            loss = criterion(logits, masks)
        optimizer.zero_grad()
        loss.backward()
        pg.check_finite({name: p.grad for name, p in model.named_parameters()})
        optimizer.step()
        if step % 8 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
