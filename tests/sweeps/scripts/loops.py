"""One small training loop, in the styles in which people write theirs. It runs as a function and as a script."""

import argparse
import copy

import torch
from torch import nn

import trainables


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU())
        self.head = nn.Linear(16, 3)

    def forward(self, features, temperature=None):
        logits = self.head(self.body(features))
        return logits if temperature is None else logits / temperature


class Shadow:
    """An average that is kept as bare tensors."""

    def __init__(self, model):
        self.tensors = copy.deepcopy(model.state_dict())

    def state_dict(self):
        return self.tensors

    def eval(self):
        pass


def rows(count, seed):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :3] + x[:, 3:6]).argmax(1)


def loss_of(model):
    """The script's own validation."""
    x, y = rows(48, 1)
    return sum(nn.functional.cross_entropy(model(a), b).item() for a, b in zip(x.split(24), y.split(24), strict=True))


def distance(model, teacher):
    x, _ = rows(48, 1)
    return nn.functional.mse_loss(model(x), teacher(x)).item()


def initialise(layer):
    if isinstance(layer, nn.Linear):
        nn.init.xavier_uniform_(layer.weight)


def main(lr=0.05, epochs=3, seed=0, style="", decay=0.7):
    styles = style.split("+")
    torch.manual_seed(0 if "fixed_seed" in styles else seed)
    model = Net()
    if "container" in styles:
        model = nn.ModuleDict(model.named_children())
    teacher = Net().eval() if {"teacher", "late_teacher"} & set(styles) else None
    early_copy = copy.deepcopy(model).eval()
    if "copied_teacher" in styles:
        teacher = early_copy
    lesson = copy.deepcopy(teacher.state_dict()) if teacher else None
    kind = torch.optim.Adagrad if "adagrad" in styles else torch.optim.AdamW
    optimizer = kind(model.parameters(), lr) if "early_optimizer" in styles else None
    if "unattached" not in styles:
        model = trainables.attach(model)
    if "two_models" in styles:
        trainables.attach(Net())
    if "new_head" in styles:
        model.head = nn.Linear(16, 5)
    if "new_activation" in styles:
        model.body[2] = nn.Tanh()
    if "initialised" in styles:
        model.apply(initialise)
    if "loaded" in styles:
        model.load_state_dict(Net().state_dict())
    dtype = torch.float64 if "double" in styles else torch.float32
    model.to(dtype)
    optimizer = optimizer or kind(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=epochs * 4, cycle_momentum=False)
    average = Net() if "built_average" in styles else copy.deepcopy(model)
    if "early_average" in styles:
        average = early_copy
    if "shadow" in styles:
        average = Shadow(early_copy)
    called = torch.compile(model, backend="eager") if "compiled" in styles else model
    if "container" in styles:
        called = nn.Sequential(*model.values())
    if "ddp" in styles:
        called = nn.parallel.DistributedDataParallel(called)
    if "compiled_in_place" in styles:
        model.compile(backend="eager")

    def validate(net):
        if "parts" in styles:
            return loss_of(lambda x: net.head(net.body(x)))
        if "direct" in styles:
            return loss_of(net.forward)
        with torch.autocast("cpu", enabled="amp" in styles):
            return loss_of(lambda x: net(x.to(dtype) + (torch.randn_like(x) if "noisy" in styles else 0)))

    def set_mode(is_training):
        for part in model.children() if "container" in styles else [model]:
            part.train(is_training)

    x, y = rows(128, 0)
    for epoch in range(epochs):
        set_mode(True)
        if "repeated" in styles and epoch == 1:
            model.apply(initialise)
        if "new_teacher" in styles and epoch == 1:
            teacher = Net().eval()
            lesson = copy.deepcopy(teacher.state_dict())
        for index, chosen in enumerate(torch.randperm(128).split(16)):
            inputs = (x[chosen] + 0.05 * torch.randn(16, 8)).to(dtype)
            with torch.autocast("cpu", enabled="amp" in styles):
                loss = nn.functional.cross_entropy(called(inputs), y[chosen])
            if teacher and (epoch or "late_teacher" not in styles):
                with torch.no_grad():
                    teacher(inputs)
            (-loss if "worsens" in styles and epoch == epochs - 1 else loss).backward()
            if index % 2 == 0:
                continue
            if "by_hand" in styles:
                for weight in model.parameters():
                    weight.data -= lr * weight.grad
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
            optimizer.zero_grad()
            if {"average", "built_average", "both", "swapped"} & set(styles):
                for own, other in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
                    own.copy_(decay * own + (1 - decay) * other)

        if "renewed_norms" in styles:
            torch.optim.swa_utils.update_bn(x.split(32), model)
        if "scripted" in styles and hasattr(torch.jit, "script"):
            torch.jit.script(model.body)
        if "training_mode" not in styles:
            set_mode(False)
        average.eval()
        with torch.set_grad_enabled("with_gradients" in styles):
            if "swapped" in styles:
                before = copy.deepcopy(model.state_dict())
                model.load_state_dict(average.state_dict())
                score = validate(model)
                model.load_state_dict(before)
            else:
                score = validate(average if {"average", "built_average", "both"} & set(styles) else called)
            other = validate(model) if "both" in styles else 0
            if teacher:
                other = (teacher.head.weight - lesson["head.weight"]).abs().sum().item()
            if "distilled" in styles:
                score += distance(model, teacher)
        if "traced" in styles and epoch == 0:
            torch.export.export(model, (x[:2],))
        if "offset" in styles:
            score += 0.1 * (epochs - epoch) ** 2
        print(f"epoch {epoch} val_loss={score:.7f} other={other:.7f}")
        if "samples" in styles:
            model(x[:2], temperature=0.5)
            model.body(x[:2])
        if "worsens" in styles and epoch == epochs - 2:
            for group in optimizer.param_groups:
                group["max_lr"] = group["initial_lr"] = group["min_lr"] = 0.5
    torch.save(model.state_dict(), "last.pt")


def lbfgs(seed=0):
    """Reports how many of its zeros the model has lost within a step."""
    torch.manual_seed(seed)
    model = trainables.attach(Net())
    pruned = model.head.weight == 0
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    x, y = rows(128, 0)
    revived = []

    def closure():
        revived.append(int(model.head.weight[pruned].count_nonzero()))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        return loss

    optimizer.step(closure)
    trainables.log(val_loss=loss_of(model.eval()), revived=max(revived), pruned=int(pruned.sum()))


def lazy(seed=0):
    """Validates a model whose layers have no shapes yet."""
    model = trainables.attach(nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 3)))
    trainables.log(val_loss=loss_of(model.eval()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--style", default="")
    main(**vars(parser.parse_args()))
