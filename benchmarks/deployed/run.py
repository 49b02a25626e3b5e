"""What `deploy=` ships, against ONNX Runtime's tools used by hand: python benchmarks/deployed/run.py PART RESULTS DATA

lenet    LeNet-300-100 at 2% of its weights. DATA is Fashion-MNIST.
minilm   all-MiniLM-L6-v2 on Banking77, with both goals. DATA holds banking77_train.csv and banking77_test.csv.
gpt2     distilgpt2 on WikiText-2, within the bytes of each peer. DATA holds wikitext2_valid.txt and wikitext2_test.txt.

Every choice is made on validation rows. The figures are worked out here from the files alone. A second run trains
nothing and times the files anew, so repeat `minilm` on a quiet machine. The models must be in the local cache.
"""

import argparse
import json
import logging
import math
import shutil
from pathlib import Path
from typing import Any

import onnx
import torch
from intents import Intents, padded
from language import Logits, blocks, next_token_loss

import sweeps
from trainables import Task, fit
from trainables.export.calls import ModelCall
from trainables.export.candidates import INPUTS, time_files
from trainables.export.onnx import OnnxFile, onnx_runtime
from trainables.export.precisions import quantise
from trainables.export.pt2 import trace
from trainables.export.sizes import Content
from trainables.storage import Location
from trainables.tasks.images import load_images

ONE_TRIAL = {"trials": 1, "slots": 1, "finalists": 0, "tracking.uri": "none"}


def session(file: Path) -> Any:
    options = onnx_runtime().SessionOptions()
    options.intra_op_num_threads = 1
    return onnx_runtime().InferenceSession(str(file), options)


def logits(opened: Any, *inputs: torch.Tensor) -> torch.Tensor:
    feed = {one.name: tensor.numpy() for one, tensor in zip(opened.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(opened.run(None, feed)[0])


def deployed(results: Path, label: str, space: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Run a sweep unless that is done, and return its `deploy` summary with the paths of its two files."""
    record = results / f"{label}.json"
    if not record.exists():
        found = sweeps.sweep(space, ONE_TRIAL | settings, results=str(results))
        summary = found.summary["deploy"]
        paths = {f"{name}_path": f"{found.folder}/deploy/{summary[name]['file']}" for name in ("dense", "chosen")}
        record.write_text(json.dumps(summary | paths | {"folder": str(found.folder)}))
    return json.loads(record.read_text())


def described(summary: dict[str, Any]) -> str:
    chosen = summary["chosen"]
    return f"{chosen['precision']}, {chosen['sparsity']:.0%} of {chosen.get('structure', 'nothing')} removed"


def by_hand(dense: Path, target: Path, tool: str) -> Path:
    """Quantise a file with one of ONNX Runtime's tools at its defaults.

    `4 bits, all` first rewrites each Gemm, which that tool would skip, and gives it the embeddings too.
    """
    onnx_runtime()
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.quantization.onnx_model import ONNXModel

    logging.disable(logging.WARNING)
    file = target / tool.replace(", ", "-").replace(" ", "") / "model.onnx"
    if file.exists():
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    model = onnx.load(dense)
    del model.graph.value_info[:]
    if tool == "dynamic int8":
        quantize_dynamic(model, file)
        return file
    operators = None
    if tool == "4 bits, all":
        ONNXModel(model).replace_gemm_with_matmul()
        untie(model.graph)
        operators = ("MatMul", "Gather")
    quantiser = MatMulNBitsQuantizer(model, op_types_to_quantize=operators)
    quantiser.process()
    quantiser.model.save_model_to_file(str(file), False)
    return file


def untie(graph: Any) -> None:
    """Store each transposed weight as a constant of its own, since the quantiser takes no other."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Transpose" and node.input[0] in weights]:
        transposed = onnx.numpy_helper.to_array(weights[node.input[0]]).T
        graph.initializer.append(onnx.numpy_helper.from_array(transposed, node.output[0]))
        graph.node.remove(node)


def lenet(arguments: argparse.Namespace) -> None:
    test = load_images(arguments.data, None).test
    images, labels = torch.utils.data.default_collate([test[row] for row in range(len(test))])  # type: ignore[arg-type,index]
    for seed in arguments.seeds:
        settings = {"task.path": str(arguments.data), "seed": seed, "name": f"lenet-{seed}", "pruning": "lenet"}
        settings |= {"train.epochs": arguments.epochs, "pruning.train.epochs": 2 * arguments.epochs}
        settings |= {"deploy": "smallest", "deploy.tolerance_abs": 0.05, "objective": "val/accuracy"}
        exact = deployed(arguments.results, f"lenet-{seed}-fp32", "lenet", settings | {"deploy.precisions": "fp32"})
        smallest = deployed(arguments.results, f"lenet-{seed}", "lenet", settings)
        expected = sweeps.load(exact["folder"]).pruned_model(images).detach()
        dense = Path(exact["dense_path"])
        files = {"dense": dense} | {described(one): Path(one["chosen_path"]) for one in (exact, smallest)}
        for name, file in files.items():
            found = logits(session(file), images)
            print(
                f"seed {seed}, {name}: {dense.stat().st_size / file.stat().st_size:.1f}x smaller, test accuracy "
                f"{(found.argmax(1) == labels).double().mean():.2%}, logits within "
                f"{(found - expected).abs().max():.2g} of the pruned model's",
                flush=True,
            )


def minilm(arguments: argparse.Namespace) -> None:
    task = Intents(arguments.data)
    train = {"batch_size": 32, "val_batch_size": 32, "lr": 2e-4, "lr_scales": {"head": 25}, "warmup_steps": 30}
    if not (start := arguments.results / "minilm.pt").exists():
        torch.save(fit(task, train | {"epochs": 2}, objective="val/accuracy").model.state_dict(), start)
    train |= {"init_from": str(start), "steps": arguments.steps, "warmup_steps": 10, "schedule": "linear"}
    space = arguments.results / "intents" / "space.yaml"
    space.parent.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("intents.py"), space.parent)
    task_settings = {"_target_": "intents.Intents", "path": str(arguments.data)}
    space.write_text(json.dumps({"task": task_settings, "train": train, "objective": "val/accuracy"}))
    files = {}
    for goal in arguments.goals:
        settings = {"deploy": goal, "deploy.tolerance_abs": arguments.tolerance, "name": "minilm"}
        label = f"minilm-{goal}-{arguments.tolerance}"
        summary = deployed(arguments.results, label, space, settings | dict(arguments.set))
        files["dense"] = Path(summary["dense_path"])
        files[f"{goal} ({described(summary)})"] = Path(summary["chosen_path"])
    for tool in ("dynamic int8", "4 bits, all"):
        files[f"by hand, {tool}"] = by_hand(files["dense"], arguments.results / "minilm-peers", tool)
        shutil.copy(files["dense"].with_name(INPUTS), files[f"by hand, {tool}"].parent)
    latencies = time_files([(Location(str(file.parent)), file.name) for file in files.values()], threads=1)
    rows: Any = task.data().test
    batches = [padded(rows[start : start + 16]) for start in range(0, len(rows), 16)]
    for (name, file), latency_ms in zip(files.items(), latencies, strict=True):
        opened = session(file)
        right = sum(int((logits(opened, ids, mask).argmax(1) == labels).sum()) for ids, mask, labels in batches)
        print(
            f"{name}: {files['dense'].stat().st_size / file.stat().st_size:.1f}x smaller, {latency_ms:.2f} ms, "
            f"{latencies[0] / latency_ms:.2f}x faster, test accuracy {right / len(rows):.2%}",
            flush=True,
        )


def gpt2(arguments: argparse.Namespace) -> None:
    """Choose among the stage's files as `deploy.max_bytes` does, without a sweep around the pretrained model."""
    valid = blocks(arguments.data / "wikitext2_valid.txt", arguments.rows + 1)
    test = blocks(arguments.data / "wikitext2_test.txt", 2 * arguments.rows)
    folder = arguments.results / "gpt2"
    folder.mkdir(exist_ok=True)
    if not (dense := folder / "model.onnx").exists():
        call = ModelCall(Task(), Logits(), [valid[0], valid[0]], "forward")
        program = trace(call, (tuple(call.example.values()), {}), call.example, free=())
        dense.write_bytes(OnnxFile.content_of(call, program).graph)

    def perplexity(file: Path, rows: list[torch.Tensor]) -> float:
        opened = session(file)
        return math.exp(sum(float(next_token_loss(logits(opened, ids), ids)) for ids in rows) / len(rows))

    def report(name: str, file: Path) -> None:
        print(f"{name}: {file.stat().st_size / 1e6:.1f} MB, test perplexity {perplexity(file, test):.2f}", flush=True)

    scores = {dense: perplexity(dense, valid[1:])}
    for precision in ("w8", "w4", "w4+w8"):
        if not (file := folder / f"{precision}.onnx").exists():
            made = quantise(Content(dense.read_bytes()), precision, lambda: [{"ids": valid[0]}], threads=1)
            file.write_bytes(made.content.graph)
            print(f"{precision} covers {made.share:.0%} of the weights, and spares {made.precise}")
        scores[file] = perplexity(file, valid[1:])
        print(f"{precision}: {file.stat().st_size / 1e6:.1f} MB, validation perplexity {scores[file]:.2f}", flush=True)
    for tool in ("4 bits", "4 bits, all"):
        report(f"by hand, {tool}", peer := by_hand(dense, folder, tool))
        ours = min((file for file in scores if file.stat().st_size <= peer.stat().st_size), key=scores.__getitem__)
        report(f"ours within that ({ours.stem})", ours)
    report("dense", dense)


def main() -> None:
    parts = {"lenet": lenet, "minilm": minilm, "gpt2": gpt2}
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=parts)
    parser.add_argument("results", type=lambda path: Path(path).absolute())
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="of lenet")
    parser.add_argument("--epochs", type=int, default=3, help="of the dense LeNet; pruning takes twice as many")
    parser.add_argument("--steps", type=int, default=200, help="of MiniLM's trial, and of each level")
    parser.add_argument("--goals", nargs="+", default=["fastest", "smallest"], help="of minilm")
    parser.add_argument("--tolerance", type=float, default=0.01, help="of minilm's validation accuracy")
    parser.add_argument("--set", nargs=2, action="append", default=[], help="a further setting of minilm")
    parser.add_argument("--rows", type=int, default=16, help="of 128 tokens that choose; twice as many test gpt2")
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
